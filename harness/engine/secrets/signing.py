"""An AWS client signs with a key that is never sent, so no redaction can learn that replay needs one."""

from collections.abc import Iterable

from harness.core.exchange import HttpRequest

_SIGNS = ("x-amz-date", "amz-sdk-request")


def signing_variables(requests: Iterable[HttpRequest]) -> tuple[str, ...]:
    """Without dummies in these, boto3 would look for credentials on the network."""
    for request in requests:
        is_bedrock = request.url.startswith("https://bedrock")  # A vcrpy filter may have left no headers.
        if is_bedrock or any(name in _SIGNS for name, _ in request.headers):
            return "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
    return ()
