"""A Caffe net as an nn.Module."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor
from torch.fx import Proxy

from ..errors import UsageError
from ..graph import Graph, Node
from ..runtime.lowering import lower
from ..runtime.net_module import NetModule
from ..runtime.unit import NetState, Unit
from .layer import USE_TO_TORCH, LayerModule
from .selection import Selection


class CaffeModule(NetModule):
    """What `load` returns. Each layer is a submodule under its own name.

    A new public attribute would need a place in keys.RESERVED, and so change stored keys.
    """

    def __init__(
        self,
        selection: Selection,
        graph: Graph,
        keys: Mapping[Node, str],
        layers: Mapping[str, LayerModule],
    ) -> None:
        shapes = {blob.name: graph.input_shapes[blob.name] for blob in graph.inputs}
        outputs, net_state = [blob.name for blob in graph.outputs], NetState(training=True)
        net = hash(selection.definition.text)
        super().__init__(lower(graph, keys, net_state), shapes, outputs, selection.source, net)
        self.loss_weights = {b.name: b.loss_weight for b in graph.outputs if b.loss_weight}
        self._selection, self._net_state = selection, net_state
        self._files: list[Path] = []  # what it was loaded from, which no converter overwrites
        self._modules.update(layers)
        self._adopt_layers()

    def _adopt_layers(self) -> None:
        self._net_state.training = self.training
        for module in self.children():
            if isinstance(module, Unit):
                module.net_state = self._net_state

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "training":
            self._net_state.training = value

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt_layers()

    def extra_repr(self) -> str:
        return f"# These are Caffe's layers; {USE_TO_TORCH}\n{super().extra_repr()}"

    def __prepare_scriptable__(self) -> NoReturn:
        raise UsageError(f"{self._source}: TorchScript cannot read Caffe's layers; {USE_TO_TORCH}")

    def _run(self, given: list[Any], extra: Sequence[Any], named: dict[str, Any]) -> Any:
        if given and isinstance(given[0], Proxy):
            raise UsageError(f"{self._source}: fx cannot trace Caffe's layers; {USE_TO_TORCH}")
        return super()._run(given, extra, named)

    def __copy__(self) -> "CaffeModule":
        """Not through `__reduce__`, which would take the shared layers over."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        from .pickling import reduce_model

        return reduce_model(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # Torch converts each holder's tensor by itself, which can part what layers share.
        held = [
            (module, name, id(tensor))
            for module in self.children()
            for named in (module.named_parameters, module.named_buffers)
            for name, tensor in named(recurse=False, remove_duplicate=False)
        ]
        super()._apply(fn, recurse)
        converted: dict[int, Tensor] = {}
        for module, name, identity in held:
            setattr(module, name, converted.setdefault(identity, getattr(module, name)))
        return self


def selection_of(model: CaffeModule) -> Selection:
    return model._selection  # noqa: SLF001


def files_of(model: CaffeModule) -> list[Path]:
    return model._files  # noqa: SLF001
