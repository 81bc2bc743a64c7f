"""The `@harness.tool` decorator. Production code imports it, so it loads almost nothing."""

from collections.abc import Callable, Sequence
from typing import Any, TypedDict, TypeVar, Unpack, overload
from weakref import WeakKeyDictionary

from harness.core.tools import Effect, Read

F = TypeVar("F", bound=Callable[..., Any])

_decorated: WeakKeyDictionary[Any, tuple[type[Effect] | type[Read], dict[str, Any]]] = WeakKeyDictionary()


class ToolDetails(TypedDict, total=False):
    """The keyword arguments of `Effect`. `Read` takes only `skip` and `raises`."""

    skip: Sequence[str]
    raises: type[BaseException] | None
    identity: Sequence[str] | None
    key: str | None
    idempotent: bool
    undo: object
    requires: object


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(*, effect: bool | None = None, **details: Unpack[ToolDetails]) -> Callable[[F], F]: ...
def tool(function: F | None = None, /, *, effect: bool | None = None, **details: Unpack[ToolDetails]) -> Any:
    """Declare a function as a tool of every run in this process. Outside a run it changes nothing.

    It is a read, unless `effect=True` or one of `Effect`'s own arguments is given.
    """
    if effect is None:
        effect = not details.keys() <= {"raises", "skip"}
    kind = Effect if effect else Read
    arguments: dict[str, Any] = dict(details)
    kind(None, **arguments)  # Refuse a wrong argument where it is written.

    def declare(function: F) -> F:
        _decorated[getattr(function, "__func__", function)] = kind, arguments
        return function

    return declare if function is None else declare(function)


def decorated_tools() -> list[Effect | Read]:
    """Return the declaration of every function that has the decorator."""
    return [kind(function, **arguments) for function, (kind, arguments) in list(_decorated.items())]
