"""A layer with its tensors: what one step of a program runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from ..core.precision import NARROW_TYPES
from ..core.shapes import Shape, show
from ..errors import CaffeError, ShapeError, UsageError
from ..kernels import modes
from ..layers import Layer, Source
from ..layers.calling import Caller, Prepared, Situation
from ..layers.context import Leeway
from ..layers.function import Call, Notice, TransformableFunction, function_for, warn_of_flaw
from ..layers.helpers import largest_of
from .conditions import Conditions, conditions_for
from .precision import working_types
from .site import Site


@dataclass
class NetState:
    """What the layers of one net share."""

    training: bool = False
    notice: Notice = field(default_factory=Notice)


@dataclass
class Flaw:
    """How layers that work in place make a call's gradient false, as in Caffe."""

    text: str
    late: tuple[int, ...] = ()  # positions in `reads` of the blobs that they overwrite
    probes: list[Tensor] = field(default_factory=list)  # the call adds one for each


class Unit(nn.Module):
    """Takes the layer's bottoms, and returns its top or a tuple of them."""

    def __init__(self, layer: Layer, site: Site, tensors: Sequence[Tensor]) -> None:
        nn.Module.__init__(self)  # a subclass may have a stock layer among its bases
        free = layer.following_the_mode()
        caller = Caller(layer, site.bottom_count)
        is_harmless = layer.is_opaque or layer.survives_own_overwrite()
        reads_its_result = site.in_place and layer.reads_own_overwrite and not is_harmless
        vars(self).update(
            layer=layer,
            name=site.name,
            site=site,
            net_state=NetState(),
            _caller=caller,
            _frozen_caller=caller if free is layer else Caller(free, site.bottom_count),
            _function=function_for(site.type),
            _flaw="in place, its backward reads its own result" if reads_its_result else None,
            _has_statistics=not all(param.learned for param in site.params),
            # A PERMISSIVE sharer holds its owner's shape.
            _held={p.name: tuple(x.shape) for p, x in zip(site.params, tensors, strict=True)},
            carried=(),
        )
        for param, tensor in zip(site.params, tensors, strict=True):
            holder = self._parameters if isinstance(tensor, nn.Parameter) else self._buffers
            holder[param.name] = tensor  # type: ignore[assignment]

    layer: Layer
    name: str
    site: Site
    net_state: NetState
    _caller: Caller
    _frozen_caller: Caller
    _function: Any
    _flaw: str | None
    _has_statistics: bool
    _held: dict[str, Shape]
    carried: Sequence[Tensor]  # the state that its last call left

    def forward(self, *bottoms: Tensor, flaw: Flaw | None = None) -> Tensor | tuple[Tensor, ...]:
        conditions = conditions_for(bottoms)
        tops, _ = self.run(bottoms, conditions, Leeway(), flaw)
        tops = tops if conditions.tracing else tuple(top.contiguous() for top in tops)
        return tops[0] if len(tops) == 1 else tops

    def run(
        self,
        bottoms: Sequence[Tensor],
        conditions: Conditions,
        leeway: Leeway,
        flaw: Flaw | None,
    ) -> tuple[tuple[Tensor, ...], Prepared | None]:
        """The tops, in any layout; and what gave them, if calling its kernel is all it takes."""
        # Under a transform, the compiler would take the inputs for constants.
        run = modes.uncompiled(self._run) if conditions.transforming else self._run
        try:
            if not conditions.autocasting:
                return run(bottoms, conditions, leeway, flaw)
            with torch.autocast(bottoms[0].device.type if bottoms else "cpu", enabled=False):
                return run(bottoms, conditions, leeway, flaw)
        except CaffeError as error:
            raise self.named(error) from None
        except RuntimeError as error:
            if not conditions.transforming:
                raise
            raise self.named(UsageError(f"torch.func cannot follow it: {error}")) from error

    def named(self, error: CaffeError) -> CaffeError:
        return type(error)(f"{self.site.label}: {error}") if self.site.label else error

    def mode(self) -> bool:
        """Whether it computes as in TRAIN."""
        fixed = self.site.training
        return self.training if fixed is None or self._is_frozen() else fixed

    def acting_layer(self) -> Layer:
        """Its layer; if it is frozen, without the settings that this overrides."""
        return (self._frozen_caller if self._is_frozen() else self._caller).layer

    def _is_frozen(self) -> bool:
        """To put one layer of a training net in eval mode overrides the layer's own settings."""
        return self.net_state.training and not self.training

    def tensors(self) -> list[Tensor]:
        """Its parameters, in the shapes that the layer asked for."""
        tensors = []
        for param in self.site.params:
            tensor = getattr(self, param.name)
            self.check_tensor(param.name, tensor)
            tensors.append(tensor if tensor.shape == param.shape else tensor.view(param.shape))
        return tensors

    def check_tensor(self, name: str, tensor: object) -> None:
        if not isinstance(tensor, Tensor) or tensor.shape != self._held[name]:
            given = show(tensor.shape) if isinstance(tensor, Tensor) else repr(tensor)
            raise ShapeError(
                f"its {name} must have shape {show(self._held[name])}, not {given}; change the "
                "prototxt, or put a module of your own in this layer's place"
            )

    def top_shapes(self, bottoms: Sequence[Shape]) -> list[Shape]:
        try:
            return self._caller.top_shapes(bottoms)
        except CaffeError as error:
            raise self.named(error) from None

    def affine(self) -> tuple[Tensor, Tensor] | None:
        """`Layer.affine`, in float64 and flat."""
        if (self.site.bottom_count, self.site.top_count) != (1, 1):
            return None
        if type(self.layer).affine is Layer.affine:  # then its weights need no copy
            return None
        terms = type(self.layer).affine(
            self.layer, self.mode(), *(x.double() for x in self.tensors())
        )
        return terms and (terms[0].flatten(), terms[1].flatten())

    def top_bound(self, largest: float) -> float:
        if terms := self.affine():
            return largest * largest_of(terms[0]) + largest_of(terms[1])
        return self.layer.top_bound(largest, *self.tensors())

    def _run(
        self,
        bottoms: Sequence[Tensor],
        conditions: Conditions,
        leeway: Leeway,
        flaw: Flaw | None,
    ) -> tuple[tuple[Tensor, ...], Prepared | None]:
        layer, site = self.layer, self.site
        if isinstance(layer, Source):
            like, pairs = self.get_buffer("_like"), zip(layer.fillers, site.top_shapes, strict=True)
            return tuple(filler.fill(like.new_empty(shape)) for filler, shape in pairs), None
        if len(bottoms) != site.bottom_count:
            raise UsageError(f"it takes {site.bottom_count} bottom(s), not {len(bottoms)}")
        if conditions.transforming and layer.is_opaque:
            raise UsageError("it works outside torch, where torch.func and forward mode cannot go")
        training, params = self.mode(), self.tensors()
        work, back = working_types(
            layer.mixed_precision, bottoms, self._has_statistics, conditions.narrow
        )
        inputs = [*bottoms, *params] if work is None else [x.to(work) for x in (*bottoms, *params)]
        if conditions.transforming and self._has_statistics:  # which are updated before backward
            inputs[len(bottoms) :] = [x.clone() for x in inputs[len(bottoms) :]]
        # Where nothing is computed, autograd's own views serve.
        is_view = layer.shares_diff != "never" or layer.passes_through(training)
        recording = conditions.recording and not is_view
        needs = self._needs(inputs, conditions) if recording else (False,) * len(inputs)

        tuned = (conditions.tuned or bool(leeway.spare)) and not is_view
        situation = Situation(training, needs, leeway, tuned)
        caller = self._frozen_caller if self._is_frozen() else self._caller
        if conditions.tracing:
            prepared = caller.for_tracing(inputs, situation, checked=not conditions.exporting)
        else:
            prepared = caller.prepared(inputs, situation)
        state = () if conditions.exporting else self.carried
        if conditions.exporting and layer.carries_state:
            text = f"layer {site.name!r}: an export keeps no state between calls; set expose_hidden"
            modes.assert_in_graph(~layer.resumes(*bottoms), text)
        if any(needs) and not prepared.is_empty:
            tops, new_state = self._record(prepared, inputs, state, conditions, flaw)
        elif recording:
            with torch.no_grad():
                tops, ctx = prepared.forward([x.detach() for x in inputs], state)
            new_state = ctx.new_state
        else:
            tops, ctx = prepared.forward(inputs, state)
            new_state = ctx.new_state
        if new_state:
            self._keep(params, new_state, conditions)
        if back is not None:
            tops = tuple(top.to(back) for top in tops)
        is_simple = (
            work is None and len(state) + len(new_state) == 0 and prepared.top_shapes is not None
        )
        return tops, prepared if is_simple else None

    def _needs(self, inputs: Sequence[Tensor], conditions: Conditions) -> tuple[bool, ...]:
        """Under a transform, a tensor does not tell whether it is being differentiated."""
        site, refused = self.site, self.layer.refused_bottoms
        learned = [*[True] * site.bottom_count, *(param.learned for param in site.params)]
        return tuple(
            (learned[i] and x.is_floating_point() if conditions.transforming else x.requires_grad)
            and site.top_count > 0
            and i not in refused
            for i, x in enumerate(inputs)
        )

    def _record(
        self,
        prepared: Prepared,
        inputs: list[Tensor],
        state: Sequence[Tensor],
        conditions: Conditions,
        flaw: Flaw | None,
    ) -> tuple[tuple[Tensor, ...], Sequence[Tensor]]:
        """Run through the layer's autograd Function. Return the tops and the new state."""
        site = self.site
        text, late = (flaw.text, flaw.late) if flaw is not None else (self._flaw, ())
        notice = self.net_state.notice if text and not conditions.tracing else None
        if conditions.tracing:  # which refuses a Function that gets one tensor twice
            inputs = [x.view_as(x) for x in inputs]
            if text:
                warn_of_flaw(site.label, text)
        call = Call(prepared, site.label, site.in_place, late, text, notice, site.top_count)
        tops_end, probes_end = site.top_count, site.top_count + len(late)
        if conditions.transforming:
            results = TransformableFunction.apply(call, *inputs, *state)
            results = results[: probes_end + call.new_state_count]
        else:
            results = self._function.apply(call, *inputs, *state)
        if flaw is not None:
            flaw.probes.extend(results[tops_end:probes_end])
        return results[:tops_end], results[probes_end:]

    def _keep(
        self, params: Sequence[Tensor], new_state: Sequence[Tensor], conditions: Conditions
    ) -> None:
        try:
            with torch.no_grad():
                state = self.layer.keep_state(params, [x.detach() for x in new_state])
        except RuntimeError as error:
            if not conditions.transforming:
                raise
            raise UsageError(
                "torch.func does not let it update its statistics. Use eval mode, or pass its "
                "buffers in through functional_call, with a set for each item of a vmap"
            ) from error
        # Each item of a vmap starts from the kept state, and none of them replaces it.
        if state and not (
            conditions.exporting or (conditions.transforming and modes.is_batching())
        ):
            self.carried = state

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        statistics = [getattr(self, p.name) for p in self.site.params if not p.learned]

        def sparing_statistics(x: Tensor) -> Tensor:
            y = fn(x)
            is_too_narrow = y.dtype in NARROW_TYPES and any(x is kept for kept in statistics)
            return x.to(y.device, torch.float32) if is_too_narrow else y

        return super()._apply(sparing_statistics, recurse)

    def _get_name(self) -> str:
        return self.site.type

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={_brief(v)}" for name, v in self.layer.describe().items())


def is_unwatched(module: object) -> TypeGuard[Unit]:
    """Whether it is one of our layers, with no hook or patch that `run` would miss."""
    if not isinstance(module, Unit) or type(module).forward is not Unit.forward:
        return False
    own = vars(module)
    hooks = own["_forward_hooks"] or own["_forward_pre_hooks"]
    backward_hooks = own["_backward_hooks"] or own["_backward_pre_hooks"]
    return not (hooks or backward_hooks or "forward" in own or own.get("_compiled_call_impl"))


def _brief(value: object) -> str:
    """Without the digits that only come from widening a float32."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_brief, value))})"
    return f"{value:g}" if isinstance(value, float) else str(value)
