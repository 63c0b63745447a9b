"""Torch's own definitions of operators in terms of simpler ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from ..trees import tree_leaves, tree_map_only
from .draft import Blob


def decomposed(target: Any, args: Any, kwargs: Any) -> tuple[GraphModule, Sequence[Any]] | None:
    """A graph for that call, and the blobs and constants that are its inputs."""
    table = torch.export.default_decompositions()
    if target not in table:
        return None
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Blob | Tensor)]

    def call(*tensors: Tensor) -> Any:
        given = iter(tensors)
        positional, named = tree_map_only((Blob, Tensor), lambda _: next(given), (args, kwargs))
        return table[target](*positional, **named)

    try:
        blanks = [torch.empty(x.shape, dtype=getattr(x, "dtype", torch.float32)) for x in inputs]
        return make_fx(torch.func.functionalize(call), tracing_mode="fake")(*blanks), inputs
    except Exception:  # a definition may need values, or types that a blob does not have
        return None
