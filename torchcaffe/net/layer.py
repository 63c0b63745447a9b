"""Runs one layer on a net's blobs."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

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
from ..layers.context import Leeway
from ..layers.helpers import as_tuple
from ..layers.zeros import is_plain_relu, zero_rule
from .passes import Backward, Forward


class NetLayer:
    """A layer of a Net: its `name`, its `type`, and its parameters as `blobs`.

    Its net runs the passes, on the blobs in `bottoms` and `tops`, as `node` and `plan` say.
    """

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
        self.node, self.plan, self._layer = node, plan, node.layer
        self.bottoms, self.tops, self._inputs = bottoms, tops, [*bottoms, *blobs]
        self._needs = tuple(self._diffs_to_write())
        self.set_training(training)
        # Backward may read a bottom that this layer's own top replaces.
        keeps = plan.runs and self._layer.reads_inputs and not self._layer.reads_own_overwrite
        self._keeps_bottoms = node.in_place if keeps else ()
        self._may_overwrite = 0 in node.in_place and 0 not in self._keeps_bottoms
        self._weighted = {i: 0 for i, weight in enumerate(node.loss_weights) if weight}
        self._shapes = [*node.bottom_shapes, *(spec.shape for spec in node.param_specs)]
        self._top_shapes = node.top_shapes
        self._state: Sequence[Tensor] = ()
        self._caller = Caller(self._layer, len(bottoms))
        self._settled: list[Shape] | None = None  # of the inputs and tops, after the last reshape
        self._wired = [*self._inputs, *tops]
        self._computes = False
        self._has_statistics = not all(spec.learned for spec in node.param_specs)
        self._zero_rule, self._is_relu = zero_rule(self._layer), is_plain_relu(self._layer)
        self._on_cpu = all(blob.device.type == "cpu" for blob in self._wired)
        self._prepared_for: object = None
        self._last_call: Context | None = None
        self._last_top_shapes = self._top_shapes
        self._kept: dict[int, Tensor] = {}
        self._narrow: torch.dtype | None = None  # in mixed precision
        self._work_type: torch.dtype | None = None  # of its last forward, in mixed precision
        self._cast_params: list[Tensor] | None = None  # from a forward, for the backward after it

        self._shape_tops()
        if isinstance(self._layer, Source):
            self._fill(self._layer, constants=True)

    def __repr__(self) -> str:
        return f"<{self.node.label}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prepared": None}  # a kernel cannot be pickled

    def set_training(self, training: bool) -> None:
        self._training = training if self.node.training is None else self.node.training
        self._prepared: Prepared | None = None

    def mix_precision(self, narrow: torch.dtype) -> None:
        """Have products computed in that type, and let other layers follow where they can."""
        self._narrow = narrow

    def _working_types(self, inputs: list[Tensor]) -> tuple[torch.dtype | None, torch.dtype | None]:
        """The type for its inputs, and the one for its tops if that is another."""
        full, bottoms = self._wired[0].dtype, inputs[: len(self.bottoms)]
        widest = reduce(torch.promote_types, [x.dtype for x in bottoms] or [full])
        wanted = {"narrow": self._narrow, "any": widest, "full": full}[self._layer.mixed_precision]
        return (full, wanted) if self._has_statistics else (wanted, None)

    def _operands(self, memories: list[Memory], shapes: Sequence[Shape]) -> list[Tensor]:
        read = Memory.operand if self._zero_rule == "tells" else Memory.stored
        return self._cast(list(map(read, memories, shapes)))

    def _cast(self, tensors: list[Tensor]) -> list[Tensor]:
        return [x.to(self._work_type) for x in tensors] if self._work_type else tensors

    def _diffs_to_write(self) -> list[bool]:
        layer, plan = self._layer, self.plan
        if not plan.runs:
            return [False] * len(self._inputs)
        bottoms = [
            (flag or layer.writes_all_diffs) and index not in layer.refused_bottoms
            for index, flag in enumerate(plan.bottoms)
        ]
        params = [
            (flag or layer.writes_all_diffs) and spec.learned
            for flag, spec in zip(plan.params, self.node.param_specs, strict=True)
        ]
        return bottoms + params

    def reshape(self) -> None:
        """Derive the tops' shapes from the bottoms', as Caffe does before every forward."""
        if [blob.shape for blob in self._wired] == self._settled:
            return
        shapes = [blob.shape for blob in self._inputs]
        if shapes != self._shapes:
            for blob, spec in zip(self.blobs, self.node.param_specs, strict=True):
                if blob.shape != spec.shape:
                    raise ShapeError(
                        f"its {spec.name} went from shape {show(spec.shape)} to {show(blob.shape)}"
                    )
            bottoms = shapes[: len(self.bottoms)]
            self._top_shapes = [tuple(shape) for shape in self._layer.reshape(*bottoms)]
            self._shapes, self._prepared = shapes, None
        if isinstance(self._layer, Source):
            self._top_shapes = [top.shape for top in self.tops]
        self._settled = None
        self._shape_tops()
        is_empty = self.tops and not any(map(count, self._top_shapes))
        self._computes = not (
            is_empty or self._layer.shares_data or isinstance(self._layer, Source)
        )
        # Sharing is renewed each time, since another layer may have undone it.
        if self._layer.shares_diff != "from reshape":
            self._settled = [*shapes, *self._top_shapes]

    def foresee(self, shapes: dict[Blob, Shape]) -> bool:
        """Check and add the tops' coming shapes, changing no blob. False if values decide them."""
        if self._layer.shapes_depend_on_values:
            return False
        if isinstance(self._layer, Source):
            return not self._layer.feeds
        tops = self._layer.reshape(*(shapes.get(blob, blob.shape) for blob in self.bottoms))
        for top, shape in zip(self.tops, tops, strict=True):
            check_blob_shape(shape)
            shapes[top] = tuple(shape)
        return True

    def _shape_tops(self) -> None:
        for top, shape in zip(self.tops, self._top_shapes, strict=True):
            if top.shape != shape:
                top.reshape(shape)
        if self._layer.shares_diff == "from reshape":
            self.tops[0].share_data(self.bottoms[0])
            self.tops[0].share_diff(self.bottoms[0])
        # A loss weight is written into the top's diff once, and again only if the top grows.
        for index, filled in self._weighted.items():
            if self.tops[index].count() > filled:
                self.tops[index].diff.fill_(self.node.loss_weights[index])
                self._weighted[index] = self.tops[index].count()

    def forward(self, run: Forward) -> list[Tensor]:
        """Run forward, and return this layer's terms of the loss."""
        self.reshape()
        self._last_top_shapes = self._top_shapes
        if self._computes:
            self._compute(run)
        elif not (run.fed and self.feeds):
            self._produce()
        return [_loss_term(self.tops[index]) for index in self._weighted] if self._weighted else []

    @property
    def feeds(self) -> bool:
        """Whether it is a data layer."""
        return isinstance(self._layer, Source) and self._layer.feeds

    def feed(self) -> None:
        """Run a data layer, into storage that stays where it is while the shapes do."""
        self.reshape()
        self._produce()
        for top in self.tops:
            top.data_memory.writable(top.shape)

    def _produce(self) -> None:
        """Set the tops in another way than from a computed result."""
        if isinstance(self._layer, Source):
            self._fill(self._layer, constants=False)
            if self._layer.feeds:
                self._feed()
        elif self._layer.shares_data:
            for top in self.tops:
                top.share_data(self._inputs[0])

    def _fill(self, layer: Source, constants: bool) -> None:
        for top, filler in zip(self.tops, layer.fillers, strict=False):
            if filler.type != "constant" or (constants and not top.data_memory.allocated):
                values = torch.empty(top.shape, dtype=top.dtype, device=top.device)
                top.data_memory.write(filler.fill(values))

    def _feed(self) -> None:
        batch = as_tuple(self._layer.forward(Context(self._training, (), ())))
        for top, values in zip(self.tops, batch, strict=True):
            if top.shape != values.shape:
                top.reshape(values.shape)
            top.data_memory.write(values)

    def _compute(self, run: Forward) -> None:
        layer, shapes = self._layer, self._shapes
        if self._has_statistics:  # which an earlier layer may share
            run.tally.flush()
        spare = (0,) if self._may_overwrite and self.bottoms[0].data_memory.spare else ()
        read, negative_zeros = self._reading()
        inputs = [read(blob.data_memory, shapes[i]) for i, blob in enumerate(self._inputs)]
        top_type = None
        if self._narrow:
            self._work_type, top_type = self._working_types(inputs)
            inputs = self._cast(inputs)
            self._cast_params = inputs[len(self.bottoms) :] if run.backward_follows else None
        prepared, tuned = self._prepared, not (self._on_cpu and is_observed())
        if prepared is None or self._prepared_for != (spare, tuned, self._work_type):
            leeway = Leeway(spare, any_zero=self._is_relu)
            situation = Situation(self._training, self._needs, leeway, tuned)
            self._prepared = prepared = self._caller.prepared(inputs, situation)
            self._prepared_for = spare, tuned, self._work_type
        results, ctx = prepared.forward(inputs, self._state)
        if self._keeps_bottoms or ctx.private or not layer.makes_new_top:
            live = _storages([blob.data_memory for blob in self._inputs], inputs)
            results = tuple(_detached(result, live) for result in results)
            ctx.private = [_detached(tensor, live) for tensor in ctx.private]
            self._kept = {i: _detached(inputs[i], live) for i in self._keeps_bottoms}
        if top_type:
            results = tuple(result.to(top_type) for result in results)
        if ctx.new_state:
            params = [blob.data_memory.writable(blob.shape) for blob in self.blobs]
            self._state = layer.keep_state(params, ctx.new_state)
        if layer.shapes_depend_on_values:
            for top, result in zip(self.tops, results, strict=True):
                top.reshape(result.shape)
            self._last_top_shapes = [top.shape for top in self.tops]
        negative_zeros = negative_zeros or (self._is_relu and tuned)
        for index, top in enumerate(self.tops):
            top.data_memory.write(results[index], layer.makes_new_top, negative_zeros)
        self._last_call = ctx

    def _reading(self) -> tuple[Callable[[Memory, Shape], Tensor], bool]:
        """How to read the inputs, and whether a -0 that stands for 0 may then reach the tops."""
        rule = self._zero_rule
        if rule == "tells":
            return Memory.operand, False
        if rule == "forgets":
            return Memory.stored, False
        marks = [blob.data_memory.has_negative_zeros for blob in self.bottoms]
        passes = any(marks) if rule == "adds" else bool(marks) and all(marks)
        return Memory.stored if passes else Memory.operand, passes

    def backward(self, run: Backward) -> None:
        for index in self._layer.refused_bottoms:
            if index < len(self.bottoms) and self.plan.bottoms[index]:
                raise UsageError(
                    f"it has no gradient for its bottom {self.node.bottoms[index].name!r}; turn "
                    "force_backward off, or set propagate_down: false for that bottom"
                )
        if self._layer.shares_diff == "from backward":
            self.bottoms[0].share_diff(self.tops[0])
        elif self._layer.shares_diff == "never" and any(self._needs):
            diffs = self._differentiate(run)
            if run.loss_scale is not None and self.scales_its_diffs:
                diffs = [None if diff is None else diff * run.loss_scale for diff in diffs]
            self._store_diffs(diffs, run)

    @property
    def scales_its_diffs(self) -> bool:
        """Whether a loss scale goes onto its results, as such a layer may ignore its weights."""
        layer = self._layer
        weighted = {*self._weighted, *layer.constant_tops}.issuperset(range(len(self.tops)))
        return bool(self._weighted) and weighted and layer.is_loss

    def loss_weights(self) -> list[Tensor]:
        """The diffs of its tops that hold a loss weight, to be written."""
        return [self.tops[i].diff_memory.writable(self.tops[i].shape) for i in self._weighted]

    def _check_unchanged(self) -> None:
        now, then = [blob.shape for blob in self._wired], [*self._shapes, *self._last_top_shapes]
        if now != then and list(map(count, now)) != list(map(count, then)):
            raise UsageError("its blobs were reshaped after forward; run forward again first")

    def _differentiate(self, run: Backward) -> Sequence[Tensor | None]:
        layer, shapes, top_shapes = self._layer, self._shapes, self._last_top_shapes
        self._check_unchanged()
        if top_shapes and not any(map(count, top_shapes)):
            return [torch.zeros_like(blob.data) for blob in self._inputs]
        prepared = Prepared(layer, Situation(self._training, self._needs), shapes, None)
        ctx = prepared.context()
        if self._last_call and self._last_call.shapes == shapes:
            ctx.training, ctx.private = self._last_call.training, self._last_call.private

        top_diffs = self._operands([top.diff_memory for top in self.tops], top_shapes)
        if layer.reads_inputs:
            params, self._cast_params = self._cast_params or [], None
            others = self._inputs[: len(self._inputs) - len(params)]
            inputs = [*self._operands([blob.data_memory for blob in others], shapes), *params]
            ctx.inputs = [self._kept.get(index, tensor) for index, tensor in enumerate(inputs)]
        if layer.reads_tops:
            ctx.tops = self._operands([top.data_memory for top in self.tops], top_shapes)
        live = _storages([top.diff_memory for top in self.tops], top_diffs)
        if layer.reads_inputs:
            live |= _storages([blob.data_memory for blob in self._inputs], ctx.inputs)
        if layer.reads_tops:
            live |= _storages([top.data_memory for top in self.tops], ctx.tops)
        diffs = prepared.backward(ctx, top_diffs)
        return [None if diff is None else _detached(diff, live) for diff in diffs]

    def _store_diffs(self, diffs: Sequence[Tensor | None], run: Backward) -> None:
        for index, diff in enumerate(diffs):
            if diff is None or not self._needs[index]:
                continue
            if index < len(self.bottoms):
                self._inputs[index].diff_memory.write(diff)
            else:
                run.param_diffs.put(self._inputs[index], diff, self._layer.overwrites_param_diffs)


def _loss_term(top: Blob) -> Tensor:
    terms = top.data_memory.read(top.shape) * top.diff_memory.read(top.shape)
    return terms.sum() if top.shape else terms


def _storages(memories: list[Memory], tensors: Sequence[Tensor]) -> set[object]:
    """The storage of those tensors that view pinned memory, and so will be written again."""
    pairs = zip(memories, tensors, strict=False)
    return {tensor.untyped_storage() for memory, tensor in pairs if memory.pinned}


def _detached(tensor: Tensor, live: set[object]) -> Tensor:
    return tensor.clone() if live and tensor.untyped_storage() in live else tensor
