"""Every use of pytest's private names. Each fails with a clear message if this pytest lacks the name."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import pytest

_MISSING = object()


def _unsupported(name: str, feature: str) -> NoReturn:
    raise pytest.UsageError(
        f"replay-harness needs pytest's {name} for {feature}, and pytest {pytest.__version__} does not have "
        "it. Upgrade replay-harness, or install an earlier pytest."
    )


def _private(holder: object, name: str, feature: str) -> Any:
    value = getattr(holder, name, _MISSING)
    if value is _MISSING:
        _unsupported(f"{type(holder).__name__}.{name}", feature)
    return value


def skip_assertion_rewriting(pluginmanager: pytest.PytestPluginManager) -> None:
    """Keep pytest from compiling our modules again to rewrite their asserts, which takes over a second.

    This alone does not fail if the name is gone: it only saves time, and it runs in every pytest invocation.
    """
    getattr(getattr(pluginmanager, "rewrite_hook", None), "_must_rewrite", set()).discard("harness")


def parameter_sets(metafunc: pytest.Metafunc) -> list[Any]:
    """Return the parameter sets that the test has so far."""
    return list(_private(metafunc, "_calls", "sweeps"))


def set_parameter_sets(metafunc: pytest.Metafunc, calls: list[Any]) -> None:
    """Replace the test's parameter sets."""
    metafunc._calls = calls


def monkeypatched(monkeypatch: pytest.MonkeyPatch) -> list[tuple[object, str]]:
    """Return each object and attribute name that this fixture has replaced."""
    return [(target, name) for target, name, _ in _private(monkeypatch, "_setattr", "crash scenarios")]


def base_temporary_folder(config: pytest.Config) -> Path:
    """Return this process's temporary folder, without a fixture."""
    factory: pytest.TempPathFactory = _private(config, "_tmp_path_factory", "recording under xdist")
    return factory.getbasetemp()


def add_suite_properties(config: pytest.Config, properties: list[tuple[str, str]]) -> None:
    """Add properties to the suite in pytest's JUnit file, if this process writes one."""
    try:
        from _pytest.junitxml import xml_key
    except ImportError:
        _unsupported("junitxml.xml_key", "JUnit properties")
    if (writer := config.stash.get(xml_key, None)) is not None:
        for name, value in properties:
            _private(writer, "add_global_property", "JUnit properties")(name, value)


def skip_at_test(reason: str) -> BaseException:
    """Return the exception that skips a test, and reports the test's location instead of ours."""
    try:
        return pytest.skip.Exception(reason, _use_item_location=True)
    except TypeError:
        _unsupported("skip(_use_item_location)", "sweeps")


def run_unreported(item: pytest.Item, next_item: pytest.Item | None) -> list[pytest.TestReport]:
    """Run a test with fresh fixtures and a fresh instance of its class, and return its unlogged reports."""
    _forget_instance(item)
    reports: list[pytest.TestReport] = _run_test_protocol()(item, log=False, nextitem=next_item)
    _forget_instance(item)
    return reports


@cache
def _run_test_protocol() -> Callable[..., Any]:
    try:
        from _pytest.runner import runtestprotocol
    except ImportError:
        _unsupported("runtestprotocol", "running a test again")
    return runtestprotocol


def _forget_instance(item: pytest.Item) -> None:
    if not isinstance(item, pytest.Function) or item.cls is None:
        return
    before = item.instance
    vars(item).pop("_instance", None)
    item._obj = None
    if before is not None and item.instance is before:
        _unsupported("Function._instance", "running a test again")
