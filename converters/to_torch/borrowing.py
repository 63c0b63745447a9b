"""Collects the source of the classes that a written model needs, with all that they name."""

import ast
import builtins
import inspect
import sys
import textwrap
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchcaffe.errors import ConversionError

_KNOWN = {"torch": torch, "F": F, "Tensor": Tensor, "nn": nn}
_PLAIN = (bool, int, float, str, tuple)


class Borrowed:
    """`definitions` are in an order in which they can run."""

    def __init__(self) -> None:
        self.definitions: list[str] = []
        self.imports: set[str] = set()  # of the standard library
        self.names: dict[str, object] = dict(_KNOWN)

    def add(self, name: str, value: Any) -> None:
        if name in self.names:
            if self.names[name] is not value:
                raise ConversionError(f"it needs two different things that are named {name!r}")
            return
        self.names[name] = value
        home = value if isinstance(value, ModuleType) else inspect.getmodule(value)
        package = home.__name__.partition(".")[0] if home else None
        if isinstance(value, _PLAIN):
            self.definitions.append(f"{name} = {value!r}")
        elif home and (package in sys.stdlib_module_names or package == "torch"):
            self.imports.add(_import_of(name, value, home))
        elif inspect.isclass(value) or inspect.isfunction(value):
            self._define(name, value, vars(home))
        else:
            raise ConversionError(f"it needs {name!r}, which is not torch's")

    def _define(self, name: str, value: Any, scope: dict[str, Any]) -> None:
        try:
            text = textwrap.dedent(inspect.getsource(value)).rstrip()
        except (OSError, TypeError):
            raise ConversionError(f"the source of {name!r} is in no file") from None
        for used in names_in(text):
            if used in scope and used != name:
                self.add(used, scope[used])
        self.definitions.append(text)
        if name != value.__name__:
            self.definitions.append(f"{name} = {value.__name__}")


def names_in(text: str) -> Iterable[str]:
    """Those that the code reads and does not itself assign."""
    nodes = list(ast.walk(ast.parse(text)))
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    read = (node.id for node in nodes if isinstance(node, ast.Name))
    return dict.fromkeys(name for name in read if name not in own and name not in vars(builtins))


def _import_of(name: str, value: Any, home: ModuleType) -> str:
    if value is home:
        return f"import {name}" if home.__name__ == name else f"import {home.__name__} as {name}"
    return f"from {home.__name__} import {name}"
