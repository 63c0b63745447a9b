"""Gives each net a `forward` whose parameters are its inputs.

torch.export matches `dynamic_shapes` to that signature, and torch.compile counts recompilations
for each code object, so that different nets which shared one would use up each other's allowance.
"""

import keyword
import re
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

_classes: WeakValueDictionary[object, type] = WeakValueDictionary()


def with_signature(base: type, input_names: Sequence[str], net: object) -> Any:
    """The subclass whose forward calls `_run(given, extra, named)`: one for each net."""
    key = base, tuple(input_names), net
    if (known := _classes.get(key)) is not None:
        return known
    # Only plain identifiers reach the source. Other names arrive in `_named`.
    names = [name if _is_plain(name) else f"_input{i}" for i, name in enumerate(input_names)]
    parameters = "".join(f"{name}=None, " for name in names)
    source = (
        f"def forward(self, /, {parameters}*_extra, **_named):\n"
        f"    return self._run([{', '.join(names)}], _extra, _named)"
    )
    namespace: dict[str, Any] = {"__name__": base.__module__}
    exec(source, namespace)
    members = {"forward": namespace["forward"], "__doc__": base.__doc__}
    made = type(base.__name__, (base,), {**members, "__module__": base.__module__})
    return _classes.setdefault(key, made)


def _is_plain(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)) and not (
        keyword.iskeyword(name) or name == "self"
    )
