"""Everything that the taps know about the internals of other libraries.

No other module in `harness.taps`, apart from the `inside` package, may use another project's private name.
The rules here are:

- Recognise a library's classes by their public names and methods wherever that is possible, so that a
  renamed private base class changes nothing.
- Put a probe in front of every private name that remains. A probe runs once, on first use, and checks the
  name against the installed library, by behaviour where it can.
- When a probe fails, raise `IncompatibleLibrary` and fail the current run. Carrying on could store a secret,
  store an empty body or let a tool really run in a replay.

A library is probed only after the agent has used it, so this module never imports one for its own sake.
"""

import functools
import importlib
import inspect
import io
import sys
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from harness.core.errors import HarnessError
from harness.taps.inside.scope import OUTSIDE, current, entered

_T = TypeVar("_T")
_PROBE_URL = "https://probe.invalid/"


class IncompatibleLibrary(HarnessError):
    """An installed library has changed an internal that the harness relies on."""


class _Probe:
    """A check of one library that runs on first use and remembers its result."""

    def __init__(self, module: str, purpose: str, check: Callable[[Any], bool]) -> None:
        self._module = module
        self._purpose = purpose
        self._check = check
        self._passed: bool | None = None
        self._error: Exception | None = None

    def require(self) -> None:
        """Raise `IncompatibleLibrary` unless the check passes."""
        if self._passed is None:
            self._passed = self._run_check()
        if self._passed:
            return
        message = self._failure_message()
        owner = current().owner
        if owner is not None:
            owner.refuse(message)  # The agent may catch the exception, so the run is failed as well.
        raise IncompatibleLibrary(message) from self._error

    def _run_check(self) -> bool:
        try:
            with entered(OUTSIDE):
                return bool(self._check(importlib.import_module(self._module)))
        except RecursionError:
            raise  # The caller's stack is nearly full, which says nothing about the library.
        except Exception as error:
            self._error = error
            return False

    def _failure_message(self) -> str:
        package = self._module.partition(".")[0]
        name = package.replace("_", "-")
        version = getattr(sys.modules.get(package), "__version__", "(unknown version)")
        return (
            f"replay-harness cannot {self._purpose} with {name} {version}, because an internal part of "
            f"{name} that it relies on has changed. Upgrade replay-harness, or install an earlier version "
            f"of {name}."
        )


# Recognising a library's classes without importing the library.


def package_of(cls: type) -> str:
    """Return the name of the top-level package that defines a class."""
    return str(cls.__module__).partition(".")[0]


def derives_from(cls: type, package: str, *names: str) -> bool:
    """Return whether a class is, or inherits from, a class of `package` with one of these names."""
    return any(base.__name__ in names and package_of(base) == package for base in cls.__mro__)


def _inherits_method(cls: type, method: str, *packages: str) -> bool:
    """Return whether a class gets a method from one of these packages, whatever the base class is called."""
    return any(method in vars(base) and package_of(base) in packages for base in cls.__mro__)


# The standard library.

FUTURES_ERRORS_MODULE = "concurrent.futures._base"
"""The module that a cassette names for the exceptions of `concurrent.futures`."""

_CACHE_WRAPPER: type = type(functools.cache(len))


def is_functools_cache(value: object) -> bool:
    """Return whether a value is a function decorated with `functools.cache` or `functools.lru_cache`."""
    return isinstance(value, _CACHE_WRAPPER) and hasattr(value, "cache_clear")


def is_environ(cls: type) -> bool:
    """Return whether a class is that of `os.environ`, the only mapping that `os` defines."""
    return any(base.__module__ == "os" and issubclass(base, Mapping) for base in cls.__mro__)


# attrs.

ATTRS_HASH_CACHE = "_attrs_cached_hash"
"""The attribute in which attrs caches a hash. The hash differs between processes, so it is never stored."""


def attrs_fields(cls: Any) -> list[str] | None:
    """Return the field names of an attrs class, or None for any other class."""
    if not any("__attrs_attrs__" in vars(base) for base in cls.__mro__):
        return None
    if "attr" in sys.modules:  # Otherwise the class comes from a vendored copy, which cannot be probed.
        _ATTRS.require()
    return [field.name for field in cls.__attrs_attrs__]


def _check_attrs(attrs: Any) -> bool:
    instance = attrs.make_class("Probe", ["field"], frozen=True, eq=True, cache_hash=True)(1)
    hash(instance)
    return set(vars(instance)) == {"field", ATTRS_HASH_CACHE}


_ATTRS = _Probe("attrs", "store attrs classes", _check_attrs)


# pydantic. Its secrets, URLs and models have a probe each, since each loads a different part of it.


def is_pydantic_secret(cls: type) -> bool:
    """Return whether a class is `SecretStr`, `SecretBytes`, `Secret` or a subclass of one of them."""
    return _inherits_method(cls, "get_secret_value", "pydantic")


def build_pydantic_secret(cls: type, value: str | bytes) -> Any:
    """Return a secret that holds `value`, without running the class's constructor."""
    _PYDANTIC_SECRETS.require()
    return _new_secret(cls, value)


def _new_secret(cls: type, value: str | bytes) -> Any:
    secret: object = object.__new__(cls)
    object.__setattr__(secret, "_secret_value", value)
    return secret


def _check_pydantic_secrets(pydantic: Any) -> bool:
    classes = (pydantic.SecretStr, pydantic.SecretBytes, pydantic.Secret)
    return all(_new_secret(cls, "probe").get_secret_value() == "probe" for cls in classes)


def is_pydantic_url(cls: type) -> bool:
    """Return whether a class is a URL class of pydantic or pydantic-core."""
    return _inherits_method(cls, "unicode_string", "pydantic", "pydantic_core")


def is_multi_host_url(cls: type) -> bool:
    """Return whether a pydantic URL class can hold several hosts, as `PostgresDsn` can."""
    return _inherits_method(cls, "hosts", "pydantic", "pydantic_core")


def build_pydantic_url(cls: type, core_url: object) -> Any:
    """Wrap a pydantic-core URL in a pydantic URL class, without validating it again."""
    _PYDANTIC_URLS.require()
    return _new_url(cls, core_url)


def _new_url(cls: type, core_url: object) -> Any:
    url: object = object.__new__(cls)
    object.__setattr__(url, "_url", core_url)
    return url


def _check_pydantic_urls(pydantic: Any) -> bool:
    core, dsn = sys.modules["pydantic_core"], "postgres://a.invalid,b.invalid/probe"
    single = _new_url(pydantic.AnyUrl, core.Url(_PROBE_URL))
    multiple = _new_url(pydantic.PostgresDsn, core.MultiHostUrl(dsn))
    return (str(single), str(multiple)) == (_PROBE_URL, dsn)


class ModelInternals(NamedTuple):
    """What a pydantic model holds apart from its declared fields."""

    generic_origin: type | None
    """The class `Page`, if the model is a `Page[Order]`."""
    is_root: bool
    extra: dict[str, Any]
    private: dict[str, Any]


def is_pydantic_model(cls: type) -> bool:
    """Return whether a class is a pydantic 2 model. A pydantic 1 model is stored as a plain object."""
    return any(
        base.__name__ == "BaseModel" and package_of(base) == "pydantic" and "model_dump" in vars(base)
        for base in cls.__mro__[1:]
    )


def model_internals(model: Any) -> ModelInternals:
    """Return what a pydantic model holds apart from its declared fields."""
    _PYDANTIC_MODELS.require()
    return _read_internals(model)


def restore_model_internals(
    model: Any, fields_set: set[str], extra: dict[str, Any], private: dict[str, Any]
) -> None:
    """Complete a pydantic model that was created without validation and already has its fields."""
    _PYDANTIC_MODELS.require()
    _write_internals(model, fields_set, extra, private)


def _read_internals(model: Any) -> ModelInternals:
    cls = type(model)
    return ModelInternals(
        cls.__pydantic_generic_metadata__["origin"],
        cls.__pydantic_root_model__,
        getattr(model, "__pydantic_extra__", None) or {},
        getattr(model, "__pydantic_private__", None) or {},
    )


def _write_internals(
    model: Any, fields_set: set[str], extra: dict[str, Any], private: dict[str, Any]
) -> None:
    cls = type(model)
    object.__setattr__(model, "__pydantic_fields_set__", fields_set)
    if private or not cls.__pydantic_root_model__:
        object.__setattr__(model, "__pydantic_private__", private if cls.__private_attributes__ else None)
    if not cls.__pydantic_root_model__:
        has_extra = extra or cls.model_config.get("extra") == "allow"
        object.__setattr__(model, "__pydantic_extra__", extra if has_extra else None)
    if not cls.__pydantic_complete__:
        # A model with `defer_build` gets its serializer on first validation, which was skipped.
        cls.model_rebuild(raise_errors=False)


def _check_pydantic_models(pydantic: Any) -> bool:
    class Probe(pydantic.BaseModel, Generic[_T]):  # type: ignore[misc]
        model_config = pydantic.ConfigDict(extra="allow")
        field: _T
        _note: str = pydantic.PrivateAttr("probe")

    original = Probe[int](field=1, other=2)
    internals = _read_internals(original)
    copy: Any = object.__new__(type(original))
    copy.__dict__["field"] = 1
    _write_internals(copy, {"field", "other"}, internals.extra, internals.private)
    return (
        internals == (Probe, False, {"other": 2}, {"_note": "probe"})
        and copy == original
        and copy.model_fields_set == original.model_fields_set
        and copy.model_dump() == {"field": 1, "other": 2}
    )


_PYDANTIC_SECRETS = _Probe("pydantic", "replay secrets", _check_pydantic_secrets)
_PYDANTIC_URLS = _Probe("pydantic", "replay URLs", _check_pydantic_urls)
_PYDANTIC_MODELS = _Probe("pydantic", "store or replay models", _check_pydantic_models)


# httpx, httpx2 and requests. Their public properties would read from the network or change the object.


class HttpInternals(NamedTuple):
    """What a request or a response of an HTTP client holds at this moment."""

    body: Any
    """Bytes if the body is in memory. Anything else means that it has not been read."""
    request: Any
    """The request that a response answers, if it is known."""
    encoding: str | None
    """A response's text encoding, if it has been set or worked out."""


def http_internals(message: Any) -> HttpInternals:
    """Return what a request or a response holds, without reading its body or changing it."""
    _HTTP_CLIENTS[package_of(type(message))].require()
    return _read_http_internals(message)


def request_attributes(package: str, request: object) -> dict[str, Any]:
    """Return the instance attributes that make `error.request` work on an HTTP client's exception."""
    _HTTP_CLIENTS[package].require()
    return _request_attributes(request)


def _read_http_internals(message: Any) -> HttpInternals:
    attributes = vars(message)
    return HttpInternals(
        attributes.get("_content"),
        attributes.get("_request") or attributes.get("request"),
        attributes.get("encoding") or attributes.get("_encoding"),
    )


def _request_attributes(request: object) -> dict[str, Any]:
    return {"request": request, "_request": request}


def _check_httpx(httpx: Any) -> bool:
    request = httpx.Request("POST", _PROBE_URL, content=b"question")
    response = httpx.Response(200, content=b"answer", request=request)
    response.encoding = "latin-1"
    error = Exception.__new__(httpx.RequestError)
    vars(error).update(_request_attributes(request))
    return (
        _read_http_internals(request).body == b"question"
        and _read_http_internals(response) == (b"answer", request, "latin-1")
        and error.request is request
    )


def _check_requests(requests: Any) -> bool:
    request, response = requests.PreparedRequest(), requests.Response()
    response.raw, response.request, response.encoding = io.BytesIO(b"answer"), request, "latin-1"
    if isinstance(_read_http_internals(response).body, bytes):  # The body has not been read yet.
        return False
    body = response.content
    return _read_http_internals(response) == (body, request, "latin-1")


_HTTP_CLIENTS = {
    "httpx": _Probe("httpx", "store requests and responses", _check_httpx),
    "httpx2": _Probe("httpx2", "store requests and responses", _check_httpx),
    "requests": _Probe("requests", "store requests and responses", _check_requests),
}


# LangChain.

_LANGCHAIN_METHODS = ("_run", "_arun")


def langchain_tool_methods(tool: Any) -> dict[str, Any]:
    """Return the methods that a subclass of LangChain's `BaseTool` implements the tool with, by name."""
    _LANGCHAIN.require()
    methods = {name: getattr(tool, name) for name in _LANGCHAIN_METHODS}
    return {
        name: method for name, method in methods.items() if not method.__module__.startswith("langchain_core")
    }


def _check_langchain(tools: Any) -> bool:
    # This probe does not invoke a tool, because that would run the user's callbacks and send traces.
    sync_name, async_name = _LANGCHAIN_METHODS
    base = tools.BaseTool
    return sync_name in base.__abstractmethods__ and inspect.iscoroutinefunction(getattr(base, async_name))


_LANGCHAIN = _Probe("langchain_core.tools", "intercept a BaseTool subclass", _check_langchain)
