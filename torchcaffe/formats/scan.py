"""A pass over a prototxt's tokens, for what protobuf's parser does not tell.

That parser stops at the first unknown field and keeps no positions. This pass runs only when
there may be something to report.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from google.protobuf import message_factory, text_format

from ..errors import did_you_mean
from .fork_fields import DEFAULT_ONLY, FLOAT_IN_FORKS, LISTED_BY_FORKS

_CLOSERS = {"{": "}", "<": ">", "[": "]"}
_FLOAT = re.compile(r"(?!\d+$)(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?[fF]?")


@dataclass(frozen=True)
class UnknownField:
    """A field, or a value of one, that we do not support."""

    line: int
    layer: int | None  # position among the file's layers
    path: tuple[str, ...]  # from the layer, or from the net if there is none
    text: str


@dataclass
class Scan:
    unknown: list[UnknownField] = field(default_factory=list)
    layer_lines: list[int] = field(default_factory=list)
    known_text: str = ""  # the text without what is unknown, on the same lines
    respelled: bool = False  # whether it also has ours in place of a fork's way to write a field


def scan(text: str, descriptor: Any) -> Scan:
    return _Scanner(text).run(descriptor)


class _Scanner:
    def __init__(self, text: str) -> None:
        self._lines = text.split("\n")
        self._line = 0
        self._kept: list[list[str]] = [[] for _ in self._lines]
        self._tokens = text_format.Tokenizer(self._count_lines())
        self._layer: int | None = None
        self._scan = Scan()
        # For the open message, by field: where it is among the kept tokens, and its values.
        self._lists: dict[str, tuple[int, int, list[str]]] = {}

    def run(self, descriptor: Any) -> Scan:
        while not self._tokens.AtEnd():
            self._field(descriptor, ())
        self._scan.known_text = "\n".join(" ".join(tokens) for tokens in self._kept)
        return self._scan

    def _count_lines(self) -> Iterator[str]:
        # The tokenizer reads no further than the line of its current token.
        for line in self._lines:
            self._line += 1
            yield line

    def _take(self) -> tuple[int, str]:
        token = self._line, self._tokens.token
        self._tokens.NextToken()
        return token

    def _take_if(self, *wanted: str) -> list[tuple[int, str]]:
        return [self._take()] if self._tokens.token in wanted else []

    def _keep(self, *tokens: tuple[int, str]) -> None:
        for line, token in tokens:
            self._kept[line - 1].append(token)

    def _field(self, descriptor: Any, path: tuple[str, ...]) -> None:
        line, name = self._take()
        if not name.isidentifier():  # bad syntax, which the parser will report
            self._keep((line, name))
            return
        head = [(line, name), *self._take_if(":")]
        known = descriptor.fields_by_name.get(name)
        path = (*path, name)
        if known is not None and known.message_type and self._tokens.token in _CLOSERS:
            self._keep(*head)
            self._messages(known.message_type, path)
            self._keep(*self._take_if(",", ";"))
            return
        if len(head) == 1 and self._tokens.token not in _CLOSERS:
            raise text_format.ParseError(f"expected ':' or '{{' after {name!r}", line, 1)
        value = self._value()
        end = self._take_if(",", ";")
        word, written = value[0][1], " ".join(token for _, token in value)
        if known is None:
            hint = did_you_mean(name, descriptor.fields_by_name)
            self._report(line, path, f"field {'.'.join(path)!r} is not supported{hint}")
        elif known.enum_type and word.isidentifier() and word not in known.enum_type.values_by_name:
            hint = did_you_mean(word, known.enum_type.values_by_name)
            self._report(line, path, f"'{'.'.join(path)}: {word}' is not supported{hint}")
        elif (descriptor.name, name) in DEFAULT_ONLY and _is_set(known, written):
            hint = DEFAULT_ONLY[descriptor.name, name]
            self._report(line, path, f"'{'.'.join(path)}: {written}' is not supported: {hint}")
        elif (shape := LISTED_BY_FORKS.get((descriptor.name, name))) and written != "[ ]":
            self._keep_listed(line, name, shape, [token for _, token in value])
        elif (descriptor.name, name) in FLOAT_IN_FORKS and _FLOAT.fullmatch(word):
            if (number := float(word.rstrip("fF"))).is_integer():
                self._keep(*head, (line, str(int(number))))
                self._scan.respelled = True
            else:
                hint = "give a whole number"
                self._report(line, path, f"'{'.'.join(path)}: {word}' is not supported: {hint}")
        else:
            self._keep(*head, *value, *end)

    def _keep_listed(self, line: int, name: str, shape: str, tokens: list[str]) -> None:
        """A list is in brackets, or is the field given several times. It stays where it starts."""
        if name not in self._lists:
            self._lists[name] = line, len(self._kept[line - 1]), []
            self._keep((line, ""))
        line, index, values = self._lists[name]
        values += " ".join(tokens[1:-1] if tokens[0] == "[" else tokens).split(",")
        listed = ",".join(values)
        field = f"{shape} {{ dim: [{listed}] }}" if len(values) > 1 else f"{name}: {listed}"
        self._kept[line - 1][index] = field
        self._scan.respelled |= len(values) > 1 or tokens[0] == "["

    def _report(self, line: int, path: tuple[str, ...], text: str) -> None:
        self._scan.unknown.append(UnknownField(line, self._layer, path, text))

    def _messages(self, descriptor: Any, path: tuple[str, ...]) -> None:
        """One message, or a list of them in square brackets."""
        listed = self._take_if("[")
        self._keep(*listed)
        while self._tokens.token in ("{", "<"):
            self._message(descriptor, path)
            if not listed:
                return
            self._keep(*self._take_if(",", "]"))

    def _message(self, descriptor: Any, path: tuple[str, ...]) -> None:
        is_layer = self._layer is None and path in (("layer",), ("layers",))
        if is_layer:
            self._layer, path = len(self._scan.layer_lines), ()
            self._scan.layer_lines.append(self._line)
        self._keep(self._take())
        outer, self._lists = self._lists, {}
        while not self._tokens.AtEnd() and self._tokens.token not in ("}", ">"):
            self._field(descriptor, path)
        self._lists = outer
        self._keep(self._take())
        if is_layer:
            self._layer = None

    def _value(self) -> list[tuple[int, str]]:
        """A scalar, adjacent strings, or brackets with all that they hold."""
        tokens = [self._take()]
        awaited: list[str] = []
        while True:
            line, token = tokens[-1]
            if token in _CLOSERS:
                awaited.append(_CLOSERS[token])
            elif token in _CLOSERS.values() and not (awaited and awaited.pop() == token):
                raise text_format.ParseError(f"this {token!r} closes nothing", line, 1)
            if self._tokens.AtEnd() or not (awaited or self._tokens.token[0] in "'\""):
                break
            tokens.append(self._take())
        if awaited:
            raise text_format.ParseError("a bracket is never closed", tokens[0][0], 1)
        return tokens


def _is_set(known: Any, written: str) -> bool:
    """Whether that is a value of the field other than its default."""
    message = message_factory.GetMessageClass(known.containing_type)()
    try:
        text_format.Parse(f"{known.name}: {written}", message)
    except text_format.ParseError:
        return False  # the parser will report it, with its line
    return bool(getattr(message, known.name) != known.default_value)
