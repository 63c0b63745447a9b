"""How a fork's meaning is chosen where a layer's own settings cannot tell.

The choice is written into a copy of the definition, as settings that the layer could have had.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...formats import StoredBlob
from ...formats.schema import Message
from ..base import Layer

Edit = Callable[[Message], None]
# By the position of the layer in the net, then of the blob in the layer.
StoredBlobs = Mapping[int, Mapping[int, StoredBlob]]
Clue = Callable[[Message, StoredBlobs], None]
Check = Callable[[Message, type[Layer]], None]


class ForkOption(NamedTuple):
    meaning: str
    edit: Edit | None = None
    excludes: Sequence[str] = ()


FORK_OPTIONS: dict[str, ForkOption] = {}
CLUES: list[tuple[frozenset[str], Clue]] = []
_CHECKS: list[tuple[str, Check]] = []


def fork_option(name: str, meaning: str, excludes: Sequence[str] = ()) -> Callable[[Edit], Edit]:
    """Decorator for what a user's option does to each LayerParameter."""

    def register(edit: Edit) -> Edit:
        FORK_OPTIONS[name] = ForkOption(meaning, edit, excludes)
        return edit

    return register


def fork_clue(*types: str) -> Callable[[Clue], Clue]:
    """Decorator for what the rest of a NetParameter and its weights tell of layers of those types.

    It runs after the options, on nets that have such a layer.
    """

    def register(clue: Clue) -> Clue:
        CLUES.append((frozenset(types), clue))
        return clue

    return register


def fork_check(field: str) -> Callable[[Check], Check]:
    """Decorator for a test of each LayerParameter that has this field, with the class it got.

    It refuses a fork's settings that the class would pass over in silence.
    """

    def register(check: Check) -> Check:
        _CHECKS.append((field, check))
        return check

    return register


def check_fork_settings(spec: Message, kind: type[Layer]) -> None:
    for field, check in _CHECKS:
        if kind.comes_from != "user" and spec.HasField(field):
            check(spec, kind)
