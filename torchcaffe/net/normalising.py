"""Runs a net's BatchNorm and the Scale after it as one native call each way.

The blob between them is computed only for whoever asks for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ..core.blob import Blob
from ..graph import Node
from ..kernels import batch_norm
from ..kernels.batch_norm import Trace
from ..layers.helpers import per_channel
from ..layers.normalising import fits, normalise
from .layer import NetLayer
from .passes import Backward, Forward


@dataclass
class Joint:
    """What the BatchNorm knows of its Scale, and what the two hand each other."""

    position: int  # the Scale's, among the net's layers
    params: Sequence[Blob]
    is_in_place: bool
    is_learning: bool  # either of them runs backward
    norm_is_in_place: bool
    norm_wants_diff: bool
    trace: Trace | None = None  # of the BatchNorm's last forward, if that took the Scale in
    unscaled: Callable[[], Tensor] | None = None
    top: Tensor | None = None  # on its way to the Scale
    bottom_diff: Tensor | None = None  # on its way to the BatchNorm

    def may_close(self, run: Forward, channels: int) -> bool:
        are_whole = all(blob.shape == (channels,) for blob in self.params)
        return are_whole and run.may_join and self.position <= run.last


class NormLayer(NetLayer):
    """A BatchNorm, with or without a Scale."""

    joint: Joint | None = None
    _trace: Trace | None = None  # of the last forward, if that was native

    def _compute(self, run: Forward) -> None:
        joint, self._trace = self.joint, None
        if joint:
            joint.trace = joint.unscaled = joint.top = joint.bottom_diff = None
        how = self._layer.as_normaliser(self._training)
        is_learning = joint.is_learning if joint else self.needs_backward
        if how is None or (how.uses_stored and not is_learning):
            return super()._compute(run)
        memory, top = self.bottoms[0].data_memory, self.tops[0].data_memory
        x = memory.stored(self._shapes[0])
        sums = [blob.data_memory.writable(blob.shape) for blob in self.blobs]
        if not fits(how, x, sums):
            return super()._compute(run)
        joint = joint if joint and joint.may_close(run, x.shape[1]) else None
        params = [blob.data_memory.read(blob.shape) for blob in joint.params] if joint else []
        scale, bias = (*params, None, None)[:2]
        y, trace = normalise(how, x.clone() if memory.pinned else x, sums, scale, bias, run.tally)
        if not run.may_join:
            run.tally.flush()
        self._trace = trace if is_learning else None
        if joint is None:
            return top.write(y, spare=True)
        joint.top, joint.trace = y, self._trace
        if not joint.is_in_place:
            joint.unscaled = partial(batch_norm.unscaled, trace)
            top.defer(joint.unscaled)

    def _differentiate(self, run: Backward) -> Sequence[Tensor | None]:
        if self._trace is None or self._trace.x.shape != self._shapes[0]:
            return super()._differentiate(run)
        self._check_unchanged()
        if self.joint and (diff := self.joint.bottom_diff) is not None:
            self.joint.bottom_diff = None
            return [diff]
        g = self.tops[0].diff_memory.stored(self._shapes[0])
        return batch_norm.gradients(g, self._trace, None, (True, False, False))[:1]


class ScaleLayer(NetLayer):
    """The Scale that directly follows a BatchNorm, and alone reads its top."""

    joint: Joint
    _trace: Trace | None = None  # of the call that gave its last top

    def join(self, norm: NormLayer, position: int) -> None:
        is_learning = self.needs_backward or norm.needs_backward
        self.joint = norm.joint = Joint(
            *(position, self.blobs, bool(self.node.in_place), is_learning),
            *(bool(norm.node.in_place), norm.needs_backward),
        )

    def _compute(self, run: Forward) -> None:
        y, self.joint.top = self.joint.top, None
        self._trace = None if y is None else self.joint.trace
        if y is None:
            return super()._compute(run)
        self._kept = {}
        self.tops[0].data_memory.write(y, spare=True)

    def _differentiate(self, run: Backward) -> Sequence[Tensor | None]:
        trace, joint, between = self._trace, self.joint, self.bottoms[0]
        if trace is None or trace.x.shape != self._shapes[0]:
            return super()._differentiate(run)
        # Caffe's Scale reads its bottom as that is by now, unless it works in place.
        is_untouched = joint.is_in_place or between.data_memory.defers(joint.unscaled)
        is_together = run.may_join and joint.position > run.last and joint.trace is trace
        if not (is_untouched and is_together):
            self._kept = {0: batch_norm.unscaled(trace)} if joint.is_in_place else {}
            return super()._differentiate(run)

        self._check_unchanged()
        top_diff = self.tops[0].diff_memory
        g = top_diff.stored(self._shapes[0])
        scale = self.blobs[0].data_memory.read(self.blobs[0].shape)
        goes_on = self._needs[0] and joint.norm_wants_diff
        needs = (goes_on, *self._needs[1:], False)[:3]
        joint.bottom_diff, *param_diffs = batch_norm.gradients(g, trace, scale, needs)
        if self._needs[0] and not (goes_on and joint.norm_is_in_place):
            if top_diff.pinned:
                between.diff_memory.write(_scaled(g, scale))
            else:  # by then, an update may have changed the scale
                between.diff_memory.defer(partial(_scaled, g, scale.clone()))
        return [None, *param_diffs[: len(self.blobs)]]


def _scaled(g: Tensor, scale: Tensor) -> Tensor:
    return g * per_channel(scale, g)


def is_normaliser(node: Node) -> bool:
    return node.layer.as_normaliser(True) is not None


def is_scale_of(node: Node, norm: Node) -> bool:
    """Any other reader of the BatchNorm's top would have had a Split put between them."""
    reads_it = node.bottoms == norm.tops and not any(norm.loss_weights)
    return reads_it and is_normaliser(norm) and node.layer.scales_channels()
