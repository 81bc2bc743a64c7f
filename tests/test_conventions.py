"""Rules for the source under harness/ that ruff and import-linter cannot express."""

import ast
import functools
import inspect
import re
from collections import defaultdict
from pathlib import Path

import pytest

import harness

PACKAGE = Path(harness.__file__).parent

PURE_PACKAGES = ("core", "dialects", "faults", "engine", "checks")
# These modules mix pure helpers with I/O or clocks, so the import contract in pyproject.toml cannot ban them.
MIXED_MODULES = ("os", "io", "http", "urllib", "uuid", "concurrent", "threading")
PURE_NAMES = (
    "concurrent.futures.Future",
    "http.HTTPStatus",
    "io.BytesIO",
    "io.StringIO",
    "os.PathLike",
    "os.fspath",
    "os.path.commonprefix",
    "threading.Lock",
    "threading.RLock",
    "urllib.parse",
    "uuid.UUID",
)
IO_BUILTINS = ("open", "print", "input")
CLOCK_CALL = re.compile(r"datetime\.(datetime|date)\.(now|utcnow|today)")

# These start with an underscore, but they are documented.
NAMEDTUPLE_MEMBERS = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
DOCUMENTED_FUNCTIONS = {"sys._getframe", "sys._current_frames", "os._exit"}
ATTRIBUTE_FUNCTION = re.compile(r"(get|has|set|del)attr|(.*\.)?_?patches\.set")


@functools.cache
def modules():
    """Return the syntax tree of every module, by its path relative to harness/."""
    return {path.relative_to(PACKAGE): ast.parse(path.read_bytes()) for path in sorted(PACKAGE.rglob("*.py"))}


def test_every_module_has_a_docstring():
    assert [str(path) for path, tree in modules().items() if not ast.get_docstring(tree)] == []


def has_docstring(value):
    if inspect.isclass(value):
        # The source is checked, because dataclasses and named tuples generate a `__doc__`.
        # The errors give `harness` as their module.
        module = harness.core.errors if value.__module__ == "harness" else inspect.getmodule(value)
        tree = modules()[Path(module.__file__).relative_to(PACKAGE)]
        classes = (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
        return any(node.name == value.__name__ and ast.get_docstring(node) for node in classes)
    if not (inspect.isroutine(value) or inspect.ismodule(value)):
        # An instance, such as a callable object, needs a docstring other than that of its class.
        return bool(value.__doc__) and value.__doc__ != type(value).__doc__
    return bool(value.__doc__)


def undocumented_members(cls):
    """Yield the public methods and properties that lack a docstring, including those it inherits from us."""
    for base in cls.__mro__:
        if not base.__module__.startswith("harness."):
            continue
        for name, member in vars(base).items():
            is_code = inspect.isfunction(member) or isinstance(
                member, property | functools.cached_property | classmethod | staticmethod
            )
            if is_code and not name.startswith("_") and not inspect.getdoc(getattr(cls, name)):
                yield name


@pytest.mark.parametrize("module", [harness, harness.faults], ids=lambda module: module.__name__)
def test_every_public_name_has_a_docstring(module):
    missing = []
    for name in module.__all__:
        if name == "__version__":
            continue
        value = getattr(module, name)
        if not has_docstring(value):
            missing.append(name)
        if inspect.isclass(value):
            missing += [f"{name}.{member}" for member in undocumented_members(value)]
    assert missing == []


def imported_names(tree):
    """Return the full dotted name behind each name that a module imports."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                names[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    return names


def impure_uses(tree):
    """Yield the line and the name of each use of a file, socket, process or clock."""
    imports = imported_names(tree)
    prefixes = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if not isinstance(node, ast.Name | ast.Attribute) or id(node) in prefixes:
            continue
        first, dot, rest = ast.unparse(node).partition(".")
        if first in imports:
            name = imports[first] + dot + rest
            is_pure = any(f"{name}.".startswith(f"{pure}.") for pure in PURE_NAMES)
            if CLOCK_CALL.fullmatch(name) or (name.partition(".")[0] in MIXED_MODULES and not is_pure):
                yield node.lineno, name
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in IO_BUILTINS:
            yield node.lineno, node.func.id


def test_the_pure_packages_use_no_files_sockets_processes_or_clocks():
    found = [
        f"{path}:{line}: {name}"
        for path, tree in modules().items()
        if path.parts[0] in PURE_PACKAGES
        for line, name in impure_uses(tree)
    ]
    assert found == []


def is_private(name):
    return name.startswith("_") and not (name.startswith("__") and name.endswith("__"))


def defined_names(tree):
    """Yield the names of a module's functions, classes, globals, class fields and instance attributes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            yield node.attr
        if isinstance(node, ast.Module | ast.ClassDef):
            for statement in node.body:
                if isinstance(statement, ast.Assign | ast.AnnAssign):
                    for part in ast.walk(statement):
                        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                            yield part.id


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()", "type(self)")


def owner_of_namespace(node):
    """Return `x` if the node is `vars(x)` or `x.__dict__`, and None otherwise."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "vars" and node.args:
        return node.args[0]
    if isinstance(node, ast.Attribute) and node.attr == "__dict__":
        return node.value
    return None


def attribute_uses(tree):
    """Yield the owner and the name of each attribute that is used, directly or through a string."""
    for node in ast.walk(tree):
        owner = key = None
        if isinstance(node, ast.Attribute):
            yield node.value, node.attr
        elif isinstance(node, ast.Subscript):
            owner, key = owner_of_namespace(node.value), node.slice
        elif isinstance(node, ast.Call) and node.args:
            if len(node.args) > 1 and ATTRIBUTE_FUNCTION.fullmatch(ast.unparse(node.func)):
                owner, key = node.args[:2]
            elif isinstance(node.func, ast.Attribute):  # Such as vars(x).get("_name").
                owner, key = owner_of_namespace(node.func.value), node.args[0]
        if owner and isinstance(key, ast.Constant) and isinstance(key.value, str):
            yield owner, key.value


def foreign_private_uses(tree, own_names):
    """Yield the line and the text of each use of a private attribute that is not among `own_names`."""
    for owner, name in attribute_uses(tree):
        if not is_private(name) or name in own_names or name in NAMEDTUPLE_MEMBERS or is_self(owner):
            continue
        use = f"{ast.unparse(owner)}.{name}"
        if use not in DOCUMENTED_FUNCTIONS:
            yield owner.lineno, use


def test_only_compat_modules_use_the_private_names_of_other_packages():
    checked = {path: tree for path, tree in modules().items() if "compat" not in path.with_suffix("").parts}
    own_names = defaultdict(set)
    for path, tree in checked.items():
        own_names[path.parts[0]].update(defined_names(tree))
    found = [
        f"{path}:{line}: {use}"
        for path, tree in checked.items()
        for line, use in foreign_private_uses(tree, own_names[path.parts[0]])
    ]
    assert found == [], "\n".join(found)


@pytest.mark.parametrize(
    ("source", "is_reported"),
    [
        ("client._pool", True),
        ("self._client._pool = 1", True),
        ("getattr(client, '_pool', None)", True),
        ("vars(client)['_pool']", True),
        ("client.__dict__.get('_pool')", True),
        ("self._patches.set(client, '_send', send)", True),
        ("self._pool, client.__class__, row._asdict(), os._exit(1)", False),
        ("def _ours(): other._ours()", False),
    ],
)
def test_the_search_for_private_names(source, is_reported):
    tree = ast.parse(source)
    assert any(foreign_private_uses(tree, set(defined_names(tree)))) == is_reported


@pytest.mark.parametrize(
    ("source", "is_reported"),
    [
        ("open('a')", True),
        ("import os; os.environ.get('A')", True),
        ("from os.path import exists; exists('a')", True),
        ("from datetime import datetime; datetime.now().isoformat()", True),
        ("import datetime as dt; dt.date.today()", True),
        ("import urllib.request; urllib.request.urlopen(url)", True),
        ("from urllib.parse import quote; quote(pipeline.now())", False),
    ],
)
def test_the_search_for_impure_code(source, is_reported):
    assert any(impure_uses(ast.parse(source))) == is_reported
