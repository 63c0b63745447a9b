"""One layer as an nn.Module."""

from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor, nn

from ..errors import CaffeError
from ..formats.schema import to_bvlc, to_text
from ..graph import Node
from ..layers import Context, Source
from ..layers.base import as_tuple
from ..layers.function import Call
from ..layers.registry import is_from_fork
from ..layers.tracing import in_row_order, is_exporting
from ..shapes import Shape, count


class LayerModule(nn.Module):
    """Takes the layer's bottoms, and returns its top or a tuple of them."""

    def __init__(
        self,
        node: Node,
        tensors: Sequence[Tensor],
        source: str,
        like: Tensor,
        late: tuple[int, ...],
    ) -> None:
        super().__init__()
        self.layer = node.layer
        self.name = node.name
        self._label = f"{source}: {node.label}"
        self._spec = self.spec_of(node)
        self._fixed_training = node.training
        self._in_place, self._late = node.in_place, late
        self._params = [(spec.name, spec.shape) for spec in node.param_specs]
        self._checked = (node.bottom_shapes, node.top_shapes, _all_empty(node.top_shapes))
        self._state: Sequence[Tensor] = ()
        for spec, tensor in zip(node.param_specs, tensors, strict=True):
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(spec.name, tensor)
            else:
                self.register_buffer(spec.name, tensor)
        if isinstance(node.layer, Source):
            self.register_buffer("_like", like.clone(), persistent=False)  # follows .to()

    @staticmethod
    def spec_of(node: Node) -> bytes:
        """The layer's definition, from which a converter can write it again.

        A fork's layer keeps the fields that BVLC Caffe lacks: parse it with `schema.text()`.
        """
        message = (to_text if is_from_fork(type(node.layer)) else to_bvlc)(node.message)
        message.ClearField("blobs")
        return message.SerializePartialToString()

    def forward(
        self, *bottoms: Tensor, probes: list[Tensor] | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        tops = in_row_order(self._tops(bottoms, probes, (), True))
        return tops[0] if len(tops) == 1 else tuple(tops)

    def _tops(
        self,
        bottoms: Sequence[Tensor],
        probes: list[Tensor] | None = None,
        spare: Sequence[int] = (),
        in_rows: bool = False,
    ) -> tuple[Tensor, ...]:
        """The tops in any layout. The bottoms at the `spare` positions may be overwritten."""
        try:
            return self._run(bottoms, probes, spare, in_rows)
        except CaffeError as error:
            raise type(error)(f"{self._label}: {error}") from None

    def _run(
        self,
        bottoms: Sequence[Tensor],
        probes: list[Tensor] | None,
        spare: Sequence[int],
        in_rows: bool,
    ) -> tuple[Tensor, ...]:
        layer = self.layer
        if isinstance(layer, Source):
            pairs = zip(layer.fillers, self._checked[1], strict=True)
            return tuple(filler.fill(self.get_buffer("_like").new_empty(s)) for filler, s in pairs)
        exporting = is_exporting()
        shapes = [tuple(bottom.shape) for bottom in bottoms]
        if not exporting:  # there, the checks would narrow the sizes that the result takes
            _, top_shapes, empty = self._check(shapes)
            if empty:
                return tuple(bottoms[0].new_zeros(shape) for shape in top_shapes)

        params = [getattr(self, name) for name, _ in self._params]
        inputs = list(bottoms) if layer.takes_any_layout else in_row_order(bottoms)
        for param, (_, shape) in zip(params, self._params, strict=True):
            inputs.append(param if param.shape == shape else param.view(shape))  # PERMISSIVE
            shapes.append(shape)
        training = self.training if self._fixed_training is None else self._fixed_training
        state = () if exporting else self._state
        # Where nothing is computed, autograd's own views serve.
        records = torch.is_grad_enabled() and not (exporting or layer.shares_data)
        needs = self._needs(inputs) if records else ()

        if any(needs):
            tops, new_state = self._record(inputs, training, needs, state, probes, in_rows)
        else:
            inputs = [tensor.detach() for tensor in inputs] if records else inputs
            ctx = Context(training, (False,) * len(inputs), shapes, state)
            ctx.spare = spare
            tops = as_tuple(layer.forward(ctx, *inputs))
            new_state = ctx.new_state
        if new_state:
            with torch.no_grad():
                state = layer.keep_state(params, [tensor.detach() for tensor in new_state])
            if state and not exporting:
                self._state = state
        return tops

    def _check(self, shapes: list[Shape]) -> tuple[list[Shape], list[Shape], bool]:
        compiling = torch.compiler.is_compiling()
        checked = self._checked
        if compiling or shapes != checked[0]:
            top_shapes = list(self.layer.reshape(*shapes))
            checked = (shapes, top_shapes, _all_empty(top_shapes))
            if not compiling:
                self._checked = checked
        return checked

    def _needs(self, inputs: Sequence[Tensor]) -> tuple[bool, ...]:
        layer = self.layer
        if layer.top_count[1] == 0:
            return ()
        return tuple(
            tensor.requires_grad and index not in layer.refused_bottoms
            for index, tensor in enumerate(inputs)
        )

    def _record(
        self,
        inputs: list[Tensor],
        training: bool,
        needs: tuple[bool, ...],
        state: Sequence[Tensor],
        probes: list[Tensor] | None,
        in_rows: bool,
    ) -> tuple[tuple[Tensor, ...], Sequence[Tensor]]:
        """Run through the layer's autograd Function. Return the tops and the new state."""
        if torch.compiler.is_compiling():  # which refuses a Function that gets one tensor twice
            inputs = [tensor.view_as(tensor) for tensor in inputs]
        late = () if probes is None else self._late
        call = Call(self.layer, training, needs, len(inputs), self._in_place, late, in_rows)
        results = self.layer.function.apply(call, *inputs, *state)
        top_count = len(self._checked[1])
        if probes is not None:
            probes += results[top_count : top_count + len(late)]
        return results[:top_count], results[top_count + len(late) :]

    def _get_name(self) -> str:
        return self.layer.type

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={_brief(v)}" for name, v in self.layer.describe().items())


def is_unwatched(module: nn.Module) -> TypeGuard[LayerModule]:
    """Whether it is one of our layers, with no hook or patch that a direct call would miss."""
    hooks = (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
    patched = "forward" in vars(module) or module._compiled_call_impl is not None
    return type(module) is LayerModule and not hooks and not patched


def _all_empty(shapes: Sequence[Shape]) -> bool:
    return len(shapes) > 0 and all(count(shape) == 0 for shape in shapes)


def _brief(value: object) -> str:
    """Without the digits that only come from widening a float32."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_brief, value))})"
    return f"{value:g}" if isinstance(value, float) else str(value)
