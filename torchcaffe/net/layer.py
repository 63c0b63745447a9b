"""Runs one layer on a net's blobs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.blob import Blob
from ..core.fixed import FixedList
from ..core.memory import Memory
from ..core.shapes import Shape, check_blob_shape, count, show
from ..errors import ShapeError, UsageError
from ..graph import Node
from ..graph.backward import BackwardPlan
from ..kernels.modes import is_observed
from ..layers import Context, Source
from ..layers.calling import Caller, Prepared, Situation
from ..layers.helpers import as_tuple


class NetLayer:
    """A layer of a Net: its `name`, its `type`, and its parameters as `blobs`."""

    def __init__(
        self,
        node: Node,
        plan: BackwardPlan,
        training: bool,
        bottoms: list[Blob],
        tops: list[Blob],
        blobs: list[Blob],
    ) -> None:
        self.name, self.type, self.blobs = node.name, node.type, FixedList(blobs)
        self.needs_backward = plan.runs
        self._node, self._plan, self._layer = node, plan, node.layer
        self._bottoms, self._tops, self._inputs = bottoms, tops, [*bottoms, *blobs]
        self._needs = tuple(self._diffs_to_write())
        self._set_training(training)
        self._keeps_bottoms = () if self._layer.reads_own_overwrite else node.in_place
        keeps_first = plan.runs and self._layer.reads_inputs and 0 in self._keeps_bottoms
        self._may_overwrite = 0 in node.in_place and not keeps_first
        self._weighted = {i: 0 for i, weight in enumerate(node.loss_weights) if weight}
        self._shapes = [*node.bottom_shapes, *(spec.shape for spec in node.param_specs)]
        self._top_shapes = node.top_shapes
        self._state: Sequence[Tensor] = ()
        self._caller = Caller(self._layer, len(bottoms))
        self._last_call: Context | None = None
        self._last_top_shapes = self._top_shapes
        self._kept: dict[int, Tensor] = {}
        self._product_dtype: torch.dtype | None = None

        self._shape_tops()
        if isinstance(self._layer, Source):
            self._fill(self._layer, constants=True)

    def __repr__(self) -> str:
        return f"<{self._node.label}>"

    def _set_training(self, training: bool) -> None:
        self._training = training if self._node.training is None else self._node.training

    def _mix_precision(self, dtype: torch.dtype) -> None:
        """Compute in that type if this layer is one matrix product. Its blobs keep theirs."""
        if self._layer.mixed_precision == "narrow":
            self._product_dtype = dtype

    def _operands(self, memories: list[Memory], shapes: Sequence[Shape]) -> list[Tensor]:
        tensors = list(map(Memory.read, memories, shapes))
        return [x.to(self._product_dtype) for x in tensors] if self._product_dtype else tensors

    def _diffs_to_write(self) -> list[bool]:
        layer, plan = self._layer, self._plan
        if not plan.runs:
            return [False] * len(self._inputs)
        bottoms = [
            (flag or layer.writes_all_diffs) and index not in layer.refused_bottoms
            for index, flag in enumerate(plan.bottoms)
        ]
        params = [
            (flag or layer.writes_all_diffs) and spec.learned
            for flag, spec in zip(plan.params, self._node.param_specs, strict=True)
        ]
        return bottoms + params

    def _reshape(self) -> None:
        """Derive the tops' shapes from the bottoms', as Caffe does before every forward."""
        shapes = [blob.shape for blob in self._inputs]
        if shapes != self._shapes:
            for blob, spec in zip(self.blobs, self._node.param_specs, strict=True):
                if blob.shape != spec.shape:
                    raise ShapeError(
                        f"its {spec.name} went from shape {show(spec.shape)} to {show(blob.shape)}"
                    )
            bottoms = shapes[: len(self._bottoms)]
            self._top_shapes = [tuple(shape) for shape in self._layer.reshape(*bottoms)]
            self._shapes = shapes
        if isinstance(self._layer, Source):
            self._top_shapes = [top.shape for top in self._tops]
        self._shape_tops()

    def _foresee(self, shapes: dict[Blob, Shape]) -> bool:
        """Check and add the tops' coming shapes, changing no blob. False if values decide them."""
        if self._layer.shapes_depend_on_values:
            return False
        if isinstance(self._layer, Source):
            return not self._layer.feeds
        tops = self._layer.reshape(*(shapes.get(blob, blob.shape) for blob in self._bottoms))
        for top, shape in zip(self._tops, tops, strict=True):
            check_blob_shape(shape)
            shapes[top] = tuple(shape)
        return True

    def _shape_tops(self) -> None:
        for top, shape in zip(self._tops, self._top_shapes, strict=True):
            if top.shape != shape:
                top.reshape(shape)
        if self._layer.shares_diff == "from reshape":
            self._tops[0].share_data(self._bottoms[0])
            self._tops[0].share_diff(self._bottoms[0])
        # A loss weight is written into the top's diff once, and again only if the top grows.
        for index, filled in self._weighted.items():
            if self._tops[index].count() > filled:
                self._tops[index].diff.fill_(self._node.loss_weights[index])
                self._weighted[index] = self._tops[index].count()

    def _forward(self) -> list[Tensor]:
        """Run forward, and return this layer's terms of the loss."""
        self._reshape()
        self._last_top_shapes = self._top_shapes
        self._produce()
        weighted = [self._tops[index] for index in self._weighted]
        return [(top._data.read(top.shape) * top._diff.read(top.shape)).sum() for top in weighted]

    def _produce(self) -> None:
        if isinstance(self._layer, Source):
            self._fill(self._layer, constants=False)
            if self._layer.feeds:
                self._feed()
        elif self._layer.shares_data:
            for top in self._tops:
                top.share_data(self._inputs[0])
        elif not self._tops or any(map(count, self._top_shapes)):
            self._compute()

    def _fill(self, layer: Source, constants: bool) -> None:
        for top, filler in zip(self._tops, layer.fillers, strict=False):
            if filler.type != "constant" or (constants and not top._data.allocated):
                values = torch.empty(top.shape, dtype=top.dtype, device=top.device)
                top._data.write(filler.fill(values))

    def _feed(self) -> None:
        batch = as_tuple(self._layer.forward(Context(self._training, (), ())))
        for top, values in zip(self._tops, batch, strict=True):
            if top.shape != values.shape:
                top.reshape(values.shape)
            top._data.write(values)

    def _compute(self) -> None:
        layer, memories = self._layer, [blob._data for blob in self._inputs]
        spare = (0,) if self._may_overwrite and memories[0].spare else ()
        inputs = self._operands(memories, self._shapes)
        situation = Situation(self._training, self._needs, spare, False, not is_observed())
        prepared = self._caller.prepared(inputs, situation)
        results, ctx = prepared.forward(inputs, self._state)
        kept = self._keeps_bottoms if layer.reads_inputs and self._plan.runs else ()
        if kept or ctx.private or not layer.makes_new_top:
            live = _addresses(memories, inputs)
            results = tuple(_detached(result, live) for result in results)
            ctx.private = [_detached(tensor, live) for tensor in ctx.private]
            self._kept = {i: _detached(inputs[i], live) for i in kept}
        if ctx.new_state:
            self._state = layer.keep_state([blob.data for blob in self.blobs], ctx.new_state)
        for top, result in zip(self._tops, results, strict=True):
            if layer.shapes_depend_on_values:
                top.reshape(result.shape)
            top._data.write(result, layer.makes_new_top)
        self._last_call = ctx
        if layer.shapes_depend_on_values:
            self._last_top_shapes = [top.shape for top in self._tops]

    def _backward(self) -> None:
        for index in self._layer.refused_bottoms:
            if index < len(self._bottoms) and self._plan.bottoms[index]:
                raise UsageError(
                    f"it has no gradient for its bottom {self._node.bottoms[index].name!r}; turn "
                    "force_backward off, or set propagate_down: false for that bottom"
                )
        if self._layer.shares_diff == "from backward":
            self._bottoms[0].share_diff(self._tops[0])
        elif self._layer.shares_diff == "never" and any(self._needs):
            self._store_diffs(self._differentiate())

    def _differentiate(self) -> Sequence[Tensor | None]:
        layer, shapes, top_shapes = self._layer, self._shapes, self._last_top_shapes
        now = [blob.count() for blob in (*self._inputs, *self._tops)]
        if now != [count(shape) for shape in (*shapes, *top_shapes)]:
            raise UsageError("its blobs were reshaped after forward; run forward again first")
        if top_shapes and not any(map(count, top_shapes)):
            return [torch.zeros_like(blob.data) for blob in self._inputs]
        prepared = Prepared(layer, Situation(self._training, self._needs), shapes, None)
        ctx = prepared.context()
        if self._last_call and self._last_call.shapes == shapes:
            ctx.training, ctx.private = self._last_call.training, self._last_call.private

        top_diffs = self._operands([top._diff for top in self._tops], top_shapes)
        if layer.reads_inputs:
            inputs = self._operands([blob._data for blob in self._inputs], shapes)
            ctx.inputs = [self._kept.get(index, tensor) for index, tensor in enumerate(inputs)]
        if layer.reads_tops:
            ctx.tops = self._operands([top._data for top in self._tops], top_shapes)
        live = _addresses([top._diff for top in self._tops], top_diffs)
        if layer.reads_inputs:
            live |= _addresses([blob._data for blob in self._inputs], ctx.inputs)
        if layer.reads_tops:
            live |= _addresses([top._data for top in self._tops], ctx.tops)
        diffs = prepared.backward(ctx, top_diffs)
        return [None if diff is None else _detached(diff, live) for diff in diffs]

    def _store_diffs(self, diffs: Sequence[Tensor | None]) -> None:
        for index, diff in enumerate(diffs):
            if diff is None or not self._needs[index]:
                continue
            if index < len(self._bottoms):
                self._inputs[index]._diff.write(diff)
            elif self._layer.overwrites_param_diffs:
                self._inputs[index]._diff.writable(diff.shape).copy_(diff)
            else:
                self._inputs[index]._diff.writable(diff.shape).add_(diff)


def _addresses(memories: list[Memory], tensors: Sequence[Tensor]) -> set[int]:
    """Where those tensors lie that are views of pinned memory, and so will be written again."""
    pairs = zip(memories, tensors, strict=False)
    return {tensor.untyped_storage().data_ptr() for memory, tensor in pairs if memory.pinned}


def _detached(tensor: Tensor, live: set[int]) -> Tensor:
    return tensor.clone() if live and tensor.untyped_storage().data_ptr() in live else tensor
