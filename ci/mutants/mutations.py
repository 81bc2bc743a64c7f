"""Generates the mutants of a source file, using mutmut's operators and three of our own.

Code that only builds the text of a message is not mutated.
"""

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

# The first two mostly raise TypeError, and the other two add nothing to `string.wrap`.
_SKIPPED_OPERATORS = {"argument.removal", "assignment", "string.lower", "string.upper"}
_WORDING_CALLS = {"fail", "not_applicable", "inconclusive", "UsageError", "ValueError", "Conflict"}
_WORDING_CALLS |= {"brief", "clip", "count", "listed", "indented_list"}
_WORDING = re.compile(
    r".*\._?describe_\w+|.*:(detail|how|remedy|unit|verb)"
    r"|budget\.(spend_under|calls_under):(calls|models|most_expensive)"
    r"|honesty\.degraded_honestly:examples"
    r"|retries\._backoff_error:shown|volatile\._compile_custom_rule:(close|hint)"
)
"""Matches the functions, and the `function:variable` pairs, that only build the text of a message."""
_PROSE = re.compile(r"[A-Za-z,:] [A-Za-z`{]|[a-z]{2}\. ")
_EMPTY = cst.Module([])


@dataclass
class Mutant:
    """One function with one small change made to it."""

    path: str
    function: str
    lines: range
    """The lines that a test must reach to have any chance of catching the mutant."""
    source: str
    change: str

    @property
    def name(self) -> str:
        """The line that identifies the mutant in reports and in equivalent.txt."""
        return f"{Path(self.path).stem}.{self.function}: {self.change}"

    def apply(self) -> None:
        """Replace the function's code in place, so that every existing reference to it runs the mutant."""
        target = module = importlib.import_module(self.path.removesuffix(".py").replace("/", "."))
        for name in self.function.split("."):
            target = getattr(target, name)
        target = inspect.unwrap(getattr(target, "fget", None) or getattr(target, "func", target))
        namespace = {}
        exec(f"from __future__ import annotations\n{self.source}", vars(module), namespace)
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            setattr(target, part, getattr(namespace[name], part))


def generate_mutants(path: str) -> Iterator[Mutant]:
    """Yield every mutant of every function and method in a file."""
    wrapper = MetadataWrapper(cst.parse_module(Path(path).read_text()))
    positions = wrapper.resolve(PositionProvider)
    for name, function in _functions(wrapper.module):
        bare, seen = function.with_changes(decorators=(), leading_lines=()), Counter()
        before = _EMPTY.code_for_node(bare)
        for node, statement in _nodes(bare, function, f"{Path(path).stem}.{name}"):
            first, last = positions[statement].start.line, positions[statement].end.line
            if statement is not function and hasattr(statement, "body") and node is not statement:
                last = positions[node].end.line if node in positions else last
            for replacement in _replacements(node):
                source = _EMPTY.code_for_node(bare.deep_replace(node, replacement))
                change = _describe_change(before, source)
                seen[change] += 1
                if seen[change] > 1:
                    change += f" #{seen[change]}"
                yield Mutant(path, name, range(first, last + 1), source, change)


def _functions(parent, prefix=""):
    for node in parent.body:
        if isinstance(node, cst.FunctionDef):
            yield prefix + node.name.value, node
        elif isinstance(node, cst.ClassDef):
            yield from _functions(node.body, f"{node.name.value}.")


def _nodes(node, statement, function):
    """Yield each node that may be mutated, with the statement that contains it."""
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
    """Yield the mutated versions of a node."""
    for kind, name, operator in mutation_operators:
        if isinstance(node, kind) and name not in _SKIPPED_OPERATORS:
            yield from operator(node)
    match node:
        case cst.BooleanOperation():  # Drop one side of an `and` or an `or`.
            for side in (node.left, node.right):
                yield side.with_changes(lpar=[*node.lpar, *side.lpar], rpar=[*side.rpar, *node.rpar])
        case cst.If() | cst.CompIf() if not isinstance(node.test, cst.NamedExpr):  # Disable a guard.
            yield node.with_changes(test=cst.Name(str(isinstance(node, cst.CompIf))))
        case (
            cst.Expr(value=cst.Call() | cst.Yield())
            | cst.Assign(targets=[cst.AssignTarget(target=cst.Attribute() | cst.Subscript())])
        ):  # Drop a statement that has a side effect.
            yield cst.Pass()


def _describe_change(before: str, after: str) -> str:
    """Show the words that differ, with some context. Leaving out line numbers keeps the text stable."""
    old, new = before.split(), after.split()
    opcodes = difflib.SequenceMatcher(None, old, new, False).get_opcodes()
    edits = [opcode for opcode in opcodes if opcode[0] != "equal"]
    (_, start, _, new_start, _), (_, _, end, _, new_end) = edits[0], edits[-1]
    removed, added = " ".join(old[start:end]), " ".join(new[new_start:new_end])
    middle = ""
    if removed:
        middle += f"[-{removed}-]"
    if added:
        middle += f"{{+{added}+}}"
    return " ".join([*old[max(start - 2, 0) : start], middle, *old[end : end + 2]])
