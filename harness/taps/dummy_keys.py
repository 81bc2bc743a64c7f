"""Sets dummy API keys. A replay needs no key, but SDKs refuse to start without one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from harness.taps.inside.patches import Patches, acquire

# Each variable, and the others that the same SDK would take in its place.
_SDK_KEYS = {
    "OPENAI_API_KEY": (),
    "ANTHROPIC_API_KEY": ("ANTHROPIC_AUTH_TOKEN",),
    "GEMINI_API_KEY": ("GOOGLE_API_KEY",),
}


def dummy_for(name: str) -> str:
    """Return the dummy value of an environment variable."""
    return f"harness-0-dummy-{name.lower()}-0"


def variables_to_fill(recorded: Iterable[str]) -> list[str]:
    """Return the unset variables that need a dummy: the SDKs' own, and those that a cassette names."""
    names = {**dict.fromkeys(filter(_may_be_set, recorded), ()), **_SDK_KEYS}
    return [
        name
        for name, others in names.items()
        if name.isidentifier()
        and all(os.environ.get(variable, "") in ("", dummy_for(variable)) for variable in (name, *others))
    ]


def _may_be_set(name: str) -> bool:
    """A cassette may come from anyone, so it must not be able to set PATH and the like."""
    from harness.engine.secrets.rules import is_secret_name

    return is_secret_name(name)


def variables_named_in(folder: Path) -> set[str]:
    """Return the variables that the folder's cassettes name. A bad file is left for its test to report."""
    from harness.store.formats import first_record

    names: set[str] = set()
    for path in folder.rglob("*.jsonl"):
        with suppress(AttributeError, TypeError):
            names.update(map(str, first_record(path).get("secret_variables", ())))
    return names


@contextmanager
def dummy_keys(recorded: Iterable[str] = ()) -> Iterator[None]:
    """Give dummies to the unset key variables for the length of the block."""
    with ExitStack() as stack:
        for name in variables_to_fill(recorded):
            stack.callback(acquire(partial(set_variable, name, dummy_for(name)), key=("dummy", name)))
        yield


def set_variable(name: str, value: str, patches: Patches) -> None:
    """Set an environment variable until the patches are undone, unless someone changes it meanwhile."""
    before = os.environ.get(name)
    os.environ[name] = value

    def restore() -> None:
        if os.environ.get(name) != value:
            return
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before

    patches.on_undo(restore)
