"""`@harness.tool`. Production code imports this, so it loads next to nothing."""

from collections.abc import Callable
from typing import Any, TypeVar, overload
from weakref import WeakKeyDictionary

from harness.core.tools import Effect, Read

F = TypeVar("F", bound=Callable[..., Any])

_declared: WeakKeyDictionary[Any, tuple[type[Effect] | type[Read], dict[str, Any]]] = WeakKeyDictionary()


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(*, effect: bool | None = None, **details: Any) -> Callable[[F], F]: ...
def tool(function: F | None = None, /, *, effect: bool | None = None, **details: Any) -> Any:
    """Declare a function as a tool of every run in this process. Outside a run it changes nothing.

    It is a read, unless `effect=True` or one of `Effect`'s own arguments is given.
    """
    if effect is None:
        effect = not details.keys() <= {"raises", "skip"}
    kind = Effect if effect else Read
    kind(None, **details)  # A wrong argument is refused where it is written.

    def declare(function: F) -> F:
        _declared[getattr(function, "__func__", function)] = kind, details
        return function

    return declare if function is None else declare(function)


def declared_in_place() -> list[Effect | Read]:
    return [kind(function, **details) for function, (kind, details) in list(_declared.items())]
