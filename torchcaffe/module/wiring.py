"""The `forward` of a stock form, as plain values, and as the text of a method."""

import ast
import json
import keyword
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

WIDTH = 88  # ruff's and black's

# What a forward may name besides its values; and what ruff takes for digits.
_NOT_FOR_VALUES = frozenset(("self", "torch", "nn", "F", "Tensor", "float", "x", "l", "I", "O"))


class Statement(NamedTuple):
    """An expression in which `_0`, `_1`, ... stand for the values that it reads."""

    expression: str
    reads: tuple[int, ...]
    makes: tuple[int, ...]  # several are unpacked from its result
    layer: str  # the key of its layer in the loaded model


class Wiring(NamedTuple):
    inputs: tuple[int, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[int, ...]
    blobs: Mapping[int, str]  # Caffe's name for a value; the rest have none
    keys: tuple[str, ...] | None  # of the dict that it returns; else a tensor or a tuple

    def method(self) -> list[str]:
        """Its lines, indented as in a class."""
        last_read = {v: at for at, line in enumerate(self.statements) for v in line.reads}
        last_read |= dict.fromkeys(self.outputs, len(self.statements))
        names: dict[int, str] = {}
        live: set[str] = set()

        def name(value: int, fallback: str) -> str:
            stem = identifier(self.blobs.get(value, fallback), "blob")
            names[value] = numbered(stem, lambda n: n in live or n in _NOT_FOR_VALUES)
            live.add(names[value])
            return names[value]

        names |= {value: "x" for value in self.inputs if self.blobs.get(value) == "x"}
        live |= set(names.values())
        arguments = [f"{names.get(v) or name(v, 'input')}: Tensor" for v in self.inputs]
        lines = bracketed("def forward(", ["self", *arguments], f") -> {self._returns()}:", 4)
        for at, (expression, reads, makes, layer) in enumerate(self.statements):
            tree = substituted(expression, [ast.Name(names[value]) for value in reads])
            live -= {names[value] for value in reads if last_read[value] == at}
            if at == len(self.statements) - 1 and makes == self.outputs and self.keys is None:
                return lines + formatted("return ", tree, 8)
            is_passing = len(makes) == 1 and last_read.get(makes[0]) == at + 1
            if is_passing and "x" not in live and makes[0] not in self.outputs:
                names[makes[0]] = "x"  # so that the last one is freed
                live.add("x")
                targets = "x"
            else:
                targets = ", ".join(name(v, layer) if v in last_read else "_" for v in makes)
            lines += formatted(f"{targets} = ", tree, 8)
        results = [names[value] for value in self.outputs]
        if self.keys is not None:
            items = [
                f"{quote(key)}: {value}" for key, value in zip(self.keys, results, strict=True)
            ]
            return lines + bracketed("return {", items, "}", 8)
        return [*lines, f"        return {', '.join(results)}"]

    def _returns(self) -> str:
        if self.keys is not None:
            return "dict[str, Tensor]"
        count = len(self.outputs)
        return "Tensor" if count == 1 else f"tuple[{', '.join(['Tensor'] * count)}]"


def identifier(name: str, prefix: str) -> str:
    """A name from a file, in ASCII letters, digits and single underscores."""
    letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    word = re.sub(r"[^A-Za-z0-9]+", "_", letters).strip("_")[:60]
    if not word[:1].isalpha():
        word = f"{prefix}_{word}".rstrip("_")
    return f"{word}_" if keyword.iskeyword(word) else word


def numbered(stem: str, is_taken: Callable[[str], bool]) -> str:
    name, number = stem, 1
    while is_taken(name):
        number += 1
        name = f"{stem.rstrip('_')}_{number}"
    return name


def quote(text: str) -> str:
    """A Python literal, in double quotes where it is plain."""
    return json.dumps(text) if text.isascii() else ascii(text)


def substituted(expression: str, values: Sequence[ast.expr]) -> ast.expr:
    class Filling(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return values[int(node.id[1:])] if re.fullmatch(r"_\d+", node.id) else node

        def visit_Constant(self, node: ast.Constant) -> ast.expr:
            if isinstance(node.value, float):
                return ast.Name(repr(node.value).replace("e+", "e"))
            return ast.Name(quote(node.value)) if isinstance(node.value, str) else node

    return Filling().visit(ast.parse(expression, mode="eval").body)


def bracketed(start: str, items: Sequence[str], end: str, indent: int) -> list[str]:
    margin = " " * indent
    if len(line := f"{margin}{start}{', '.join(items)}{end}") <= WIDTH:
        return [line]
    return [margin + start, *(f"{margin}    {item}," for item in items), margin + end]


def formatted(start: str, tree: ast.expr, indent: int, end: str = "") -> list[str]:
    """One line if that fits; else with an item on each line, as formatters leave it."""
    margin = " " * indent
    if len(line := f"{margin}{start}{ast.unparse(tree)}{end}") <= WIDTH:
        return [line]
    if isinstance(tree, ast.Call) and (tree.args or tree.keywords):
        opening, closing = f"{ast.unparse(tree.func)}(", ")"
        items = [*(("", x) for x in tree.args), *((f"{k.arg}=", k.value) for k in tree.keywords)]
    elif isinstance(tree, ast.List | ast.Tuple):
        opening, closing = ("[", "]") if isinstance(tree, ast.List) else ("(", ")")
        items = [("", item) for item in tree.elts]
    else:
        return [line]
    inner = [text for label, item in items for text in formatted(label, item, indent + 4, ",")]
    return [margin + start + opening, *inner, margin + closing + end]
