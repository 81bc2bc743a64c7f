"""The environment that joins a child process to its run."""

from collections.abc import Mapping
from typing import Any

from harness.taps.inside.processes import hooked_environment


def hook_variables(
    base: Mapping[str, str], proxy_variables: Mapping[str, str], settings: dict[str, Any]
) -> dict[str, str]:
    """The child's whole environment: `base`, the proxy's variables, and the hooks for Python children.

    `settings` holds `port`, `token`, `live`, `parent` and `unguarded`. Whatever an outer run left in
    `base` is replaced, so the inner run wins.
    """
    return hooked_environment(base, proxy_variables, settings)
