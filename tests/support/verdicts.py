"""What a sweep would say of a run."""


def verdict(run):
    """The verdict of all the built-in checks, and the message of each that fails."""
    judged = run._journal.judged
    return judged.verdict, dict(judged.failed)
