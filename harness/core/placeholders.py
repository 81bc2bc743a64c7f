"""The form of the placeholder that stands for a secret.

It is apart from the redactor because the function tap needs it in child processes, where the redactor's
dependencies may not be installed.
"""

from harness.core.lazy import lazy_regex

PLACEHOLDER = lazy_regex(r"__SECRET_([A-Za-z0-9]++(?>(?:_[A-Za-z0-9]++)*))__")
"""Matches a placeholder. Group 1 is the secret's number, or the name of its environment variable."""
