"""The mutants of a source file: mutmut's operators and three more, outside the wording of messages."""

import difflib
import importlib
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider
from mutmut.mutation.mutators import mutation_operators

# The first two mostly raise TypeError, and the others repeat `string.wrap`.
_UNUSED = {"argument.removal", "assignment", "string.lower", "string.upper"}
_WORDING_CALLS = {"fail", "moot", "inconclusive", "UsageError", "ValueError", "Conflict"}
_WORDING_CALLS |= {"brief", "clip", "count", "listed"}
_WORDING = re.compile(
    r"(budget\.spend_under|budget\.calls_under):(calls|dearest|detail|models)|called\._name"
    r"|effects\.(_duplicate|_if_it_only_reads|no_unexpected_effects:used)|honesty\._difference"
    r"|output\.(_cannot_compare|_names|_lines|_path|found:floor)|state\._lines|volatile\._custom:(close|hint)"
    r"|restarts\.no_rework:allowed|retries\.backs_off:shown|"
    r"honesty\.degraded_honestly:wanted|.*:(how|verb|remedy|unit)"
)
"""Functions, and `function:variable`, that only put a message together."""
_PROSE = re.compile(r"[A-Za-z,:] [A-Za-z`{]|[a-z]{2}\. ")
_EMPTY = cst.Module([])


@dataclass
class Mutant:
    path: str
    function: str
    lines: range
    """A test that runs none of these cannot notice it."""
    source: str
    change: str

    @property
    def name(self) -> str:
        return f"{Path(self.path).stem}.{self.function}: {self.change}"

    def apply(self) -> None:
        """In place, so that every reference to the function is covered."""
        target = module = importlib.import_module(self.path.removesuffix(".py").replace("/", "."))
        for name in self.function.split("."):
            target = getattr(target, name)
        target = inspect.unwrap(getattr(target, "fget", target))
        made = {}
        exec(f"from __future__ import annotations\n{self.source}", vars(module), made)
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            setattr(target, part, getattr(made[name], part))


def mutants_of(path: str) -> Iterator[Mutant]:
    wrapper = MetadataWrapper(cst.parse_module(Path(path).read_text()))
    places = wrapper.resolve(PositionProvider)
    for name, function in _functions(wrapper.module):
        bare, seen = function.with_changes(decorators=(), leading_lines=()), Counter()
        before = _EMPTY.code_for_node(bare)
        for node, statement in _nodes(bare, function, f"{Path(path).stem}.{name}"):
            first, last = places[statement].start.line, places[statement].end.line
            if statement is not function and hasattr(statement, "body") and node is not statement:
                last = places[node].end.line if node in places else last
            for other in _replacements(node):
                source = _EMPTY.code_for_node(bare.deep_replace(node, other))
                change = _change(before, source)
                seen[change] += 1
                change += f" #{seen[change]}" * (seen[change] > 1)
                yield Mutant(path, name, range(first, last + 1), source, change)


def _functions(parent, prefix=""):
    for node in parent.body:
        if isinstance(node, cst.FunctionDef):
            yield prefix + node.name.value, node
        elif isinstance(node, cst.ClassDef):
            yield from _functions(node.body, f"{node.name.value}.")


def _nodes(node, statement, function):
    if isinstance(node, cst.Annotation | cst.Assert) or _is_wording(node, function):
        return
    yield node, statement
    for child in node.children:
        yield from _nodes(child, child if isinstance(child, cst.BaseStatement) else statement, function)


def _is_wording(node, function):
    match node:
        case cst.FunctionDef():
            return _WORDING.fullmatch(function)
        case cst.Assign(targets=[cst.AssignTarget(target=cst.Name(value=name))]):
            return _WORDING.fullmatch(f"{function}:{name}")
        case cst.Call(func=cst.Name(value=name)):
            return name in _WORDING_CALLS
        case cst.BaseString():
            text = _EMPTY.code_for_node(node)
            return not text.startswith("r") and _PROSE.search(text)
    return False


def _replacements(node):
    for kind, name, operator in mutation_operators:
        if isinstance(node, kind) and name not in _UNUSED:
            yield from operator(node)
    match node:
        case cst.BooleanOperation():  # A condition is forgotten.
            for side in (node.left, node.right):
                yield side.with_changes(lpar=[*node.lpar, *side.lpar], rpar=[*side.rpar, *node.rpar])
        case cst.If() | cst.CompIf() if not isinstance(node.test, cst.NamedExpr):  # A guard is.
            yield node.with_changes(test=cst.Name(str(isinstance(node, cst.CompIf))))
        case (
            cst.Expr(value=cst.Call() | cst.Yield())
            | cst.Assign(targets=[cst.AssignTarget(target=cst.Attribute() | cst.Subscript())])
        ):  # A step is.
            yield cst.Pass()


def _change(before: str, after: str) -> str:
    """The words that differ, with a few around them. It holds no line number, so it outlasts other edits."""
    old, new = before.split(), after.split()
    edits = [one for one in difflib.SequenceMatcher(None, old, new, False).get_opcodes() if one[0] != "equal"]
    (_, start, _, new_start, _), (_, _, end, _, new_end) = edits[0], edits[-1]
    gone, come = " ".join(old[start:end]), " ".join(new[new_start:new_end])
    middle = f"[-{gone}-]" * bool(gone) + f"{{+{come}+}}" * bool(come)
    return " ".join([*old[max(start - 2, 0) : start], middle, *old[end : end + 2]])
