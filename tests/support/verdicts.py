"""A helper that reads the verdict which a sweep would give a run."""


def verdict(run):
    """Return the combined verdict of the built-in checks, and the message of each check that failed."""
    judged = run._journal.judged
    return judged.verdict, dict(judged.failed)
