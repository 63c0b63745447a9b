"""torch.compile for a function whose settings never change."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch


class CompilerMissing(Exception):
    """The graph was traced, but could not be built."""


class Untraceable(Exception):
    """The function does not trace as one graph."""


def compile_once(function: Any, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """Compile it by running it once. The caller answers for later arguments being like these."""
    from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException

    # Guards would check every layer's settings on each call. To drop them is sound for a whole
    # graph, from a code object that nothing else runs.
    own = FunctionType(function.__code__.replace(), function.__globals__)
    options: dict[str, Any] = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(own, fullgraph=True, dynamic=False, options=options)
    try:
        compiled(*arguments)
    except BackendCompilerFailed as error:
        raise CompilerMissing(str(error)) from error
    except TorchDynamoException as error:
        raise Untraceable(str(error).partition("\n")[0]) from error
    return compiled
