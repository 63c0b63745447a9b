"""Forward and backward as one recorded graph. The data and the update stay outside it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.shapes import Shape
from ..errors import warn
from ..kernels import foreach
from ..kernels.cuda_graph import RECORDERS, WORTHWHILE, Work
from ..net import Net
from .randomness import random_states, set_random_states
from .updater import gradients_of, weights_of

_WARM_UP = 2  # eager passes with the same shapes, before a capture


@dataclass
class _Graph:
    replay: Work
    loss: Tensor
    key: object
    replays: int = 0


class _Unrecordable(Exception):
    """The passes do something that a graph cannot."""


class CapturedPasses:
    """Runs eagerly until the shapes are steady, and again whenever the graph has gone stale."""

    def __init__(self, net: Net) -> None:
        self._net, self._recorder = net, RECORDERS[net.device.type](net.device)
        self._graph: _Graph | None = None
        self._shapes: list[Shape] = []
        self._steady, self._warm_up, self._given_up = 0, _WARM_UP, False

    @property
    def is_replaying(self) -> bool:
        return self._graph is not None

    def run(self, overwrite: bool) -> Tensor:
        """Return the loss. With `overwrite`, the parameters' diffs start from zero."""
        net = self._net
        if self._given_up or not net.is_capturable:
            self._drop_graph()
            return run_eagerly(net, overwrite)
        net.feed()
        if self._graph and self._graph.key != (overwrite, net.replay_key()):
            self._drop_graph()
        if not self._graph and self._steady >= self._warm_up:
            self._try_capture(overwrite)
        if graph := self._graph:
            graph.replay()
            graph.replays += 1
            return graph.loss.clone()
        loss = run_eagerly(net, overwrite, fed=True)
        shapes = [blob.shape for blob in net.blobs.values()]
        self._steady, self._shapes = self._steady + 1 if shapes == self._shapes else 1, shapes
        return loss

    def _drop_graph(self) -> None:
        if self._graph:
            self._warm_up = _WARM_UP if self._graph.replays >= WORTHWHILE else 4 * self._warm_up
        self._graph, self._steady = None, 0

    def _try_capture(self, overwrite: bool) -> None:
        """This leaves the batch, the weights, their diffs and the generators as they were."""
        net = self._net
        sources = [top for layer in net.layers if not layer.bottoms for top in layer.tops]
        batch = [top.data_memory.writable(top.shape) for top in sources]  # layers work in place
        live, states = [*batch, *weights_of(net), *gradients_of(net)], random_states(net.device)
        saved = [tensor.clone() for tensor in live]

        def rewind() -> None:
            foreach.copy_(live, saved)
            set_random_states(net.device, states)

        try:
            self._graph = self._capture(overwrite, rewind)
        except _Unrecordable:
            self._given_up = True
        except RuntimeError as error:  # if the net is at fault, the eager pass says so again
            self._give_up(str(error).partition("\n")[0])
        finally:
            rewind()

    def _capture(self, overwrite: bool, rewind: Work) -> _Graph | None:
        """The check takes two passes, on other weights, so that what a graph freezes shows."""
        net, losses = self._net, []
        params = zip(weights_of(net), net.learnable_definitions, strict=True)
        learned = [weight for weight, param in params if param.lr_mult]

        def nudge() -> None:
            for weight in learned:
                weight.mul_(0.75)

        def work() -> None:
            losses.append(run_eagerly(net, overwrite, fed=True))

        host_state = torch.get_rng_state()
        if not self._recorder.rehearse(work):
            raise _Unrecordable
        if net.device.type != "cpu" and not torch.equal(host_state, torch.get_rng_state()):
            raise _Unrecordable
        nudge()
        work()
        expected = [[x.clone() for x in kind] for kind in self._results(losses[-1])]
        if not all(x.isfinite().all() for x in (*expected[0], *expected[1])):
            self._steady, self._warm_up = 0, 2 * self._warm_up  # an overflow would prove nothing
            return None
        replay = self._recorder.record(work)
        key = (overwrite, net.replay_key())
        rewind()
        replay()
        nudge()
        replay()
        # Kernels that sum in no fixed order differ in their last bits, which backward spreads.
        tolerance = 1e-3 if net.precision == "fp32" else 3e-2
        for found, wanted in zip(self._results(losses[-1]), expected, strict=True):
            if not _agree(found, wanted, tolerance):
                self._give_up("its results differ from an eager pass's")
                return None
        return _Graph(replay, losses[-1], key)

    def _results(self, loss: Tensor) -> list[list[Tensor]]:
        """Forward changes some weights, such as BatchNorm's statistics."""
        return [[loss], gradients_of(self._net), weights_of(self._net)]

    def _give_up(self, reason: str) -> None:
        self._given_up = True
        warn(
            f"{self._net.graph.definition.source}: training goes on without a CUDA graph, which "
            f"is only slower ({reason}); cuda_graphs=False skips the attempt"
        )


def run_eagerly(net: Net, overwrite: bool, fed: bool = False) -> Tensor:
    if overwrite:
        net.clear_param_diffs(lazy=True)
    return net.forward_backward(fed=fed)


def _agree(found: list[Tensor], wanted: list[Tensor], tolerance: float) -> bool:
    """Each by its norm. One that is far below the largest may be all rounding, as is the diff of
    a bias before BatchNorm. A frozen mask may be infinite.
    """
    if not wanted:
        return True
    pairs = zip(found, wanted, strict=True)
    gaps = torch.stack([torch.where(x == y, 0, x - y).norm() for x, y in pairs])
    sizes = torch.stack([y.nan_to_num(0, 0, 0).norm() for y in wanted])
    return bool((gaps <= tolerance * (sizes + sizes.max() / 100)).all())
