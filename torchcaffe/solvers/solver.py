"""Caffe's training loop."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import NoReturn

import torch
from torch import Tensor

from ..core.devices import Device, gpu_or_cpu, usable_device
from ..core.options import listed
from ..core.precision import exact
from ..errors import DivergenceError, UsageError, warn
from ..formats.files import FilePath
from ..formats.schema import enum_name
from ..log import logger
from ..net import Net
from .interrupts import holding_signals
from .losses import Losses
from .optimizers import CaffeOptimizer
from .ranks import Ranks, local_rank, under_torchrun
from .schedule import LRPolicy
from .scores import MeanOutputs, current_outputs, scores
from .settings import NetChoice, SolverFile, SolverLike
from .snapshots import Snapshots
from .starting import initial_weights, weights_files
from .updater import Updater

Recorder = Callable[[str, float, int], object]

_PATIENCE = 1.0  # seconds, after which a second Ctrl-C ends the passes


class Solver:
    """Trains as Caffe does, from a solver file or a SolverParameter.

    `weights` replaces the file's own. Without `device`, its `solver_mode` decides. Under
    torchrun, or in a process group, the ranks train together, unless `distributed` is false.
    The other options go to each Net.
    """

    def __init__(
        self,
        solver: SolverLike | SolverFile,
        weights: FilePath | Sequence[FilePath] | None = None,
        *,
        device: Device | None = None,
        dtype: torch.dtype = torch.float32,
        mixed_precision: bool = False,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        fork_options: Iterable[str] = (),
        allow_python: bool = False,
        distributed: bool = True,
        stop_on_divergence: bool = False,
    ) -> None:
        self._file = file = solver if isinstance(solver, SolverFile) else SolverFile(solver)
        self.param = param = file.param
        training, tests = file.nets()
        self.device = usable_device(choose_device(file, device), dtype)
        self._ranks = ranks = Ranks(self.device, distributed)
        self.rank = ranks.rank
        given = [weights] if isinstance(weights, str | PathLike) else weights
        files = weights_files(param.weights if given is None else given)
        stored = initial_weights(files, file.source)
        fork_options = listed(fork_options)

        def build(choice: NetChoice, share: tuple[int, int] = (0, 1)) -> Net:
            tops = {top for layer in choice.definition.message.layer for top in layer.top}
            return Net(
                choice.definition,
                stored,
                input_shapes={n: s for n, s in (input_shapes or {}).items() if n in tops},
                fork_options=fork_options,
                allow_python=allow_python,
                share=share,
                mixed_precision=mixed_precision,
                device=self.device,
                dtype=dtype,
                **choice.options,
            )

        # The ranks build from one seed, so that they shuffle alike, and then go their own ways.
        seed = param.random_seed
        if seed < 0 and ranks.count > 1:
            (seed,) = ranks.largest(int(torch.randint(2**62, (), device="cpu")))
        if seed >= 0:
            torch.manual_seed(seed)
        self.net = build(training, (ranks.rank, ranks.count))
        self.test_nets = [build(choice) for choice in tests if ranks.rank == 0]
        if ranks.rank:
            torch.manual_seed(seed + ranks.rank)
        for net in self.test_nets:
            net.debug_info = param.debug_info

        self._updater = Updater(file, self.net)
        self._snapshots = Snapshots(file, self.net, self._updater, files)
        self._snapshots.check_names()
        if param.snapshot and ranks.rank == 0:
            self._snapshots.check_writable()
        self._losses = Losses(param.average_loss, self.device)
        self._stop_on_divergence, self._warned, self._under_way = stop_on_divergence, False, False
        self._wants_stop = self._wants_snapshot = self._stopped = False
        self._last_display = (0, 0.0)
        self._callbacks: list[tuple[Callable[[], object], Callable[[], object]]] = []
        self._recorders: list[Recorder] = []

    def __getstate__(self) -> NoReturn:
        raise UsageError(
            "a solver cannot be pickled or copied; call `snapshot`, and `restore` in a new one"
        )

    def __repr__(self) -> str:
        return f"<Solver {self.param.type} for {self.net.name!r}, at iteration {self.iter}>"

    @property
    def iter(self) -> int:
        """The number of updates so far."""
        return self._updater.iteration

    @property
    def lr(self) -> float:
        """The next update's rate, before `lr_mult`."""
        return self._updater.rate

    @property
    def loss(self) -> Tensor | None:
        """The loss as Caffe logs it: weighted, and averaged over `average_loss` iterations."""
        return self._losses.smoothed

    @property
    def optimizer(self) -> CaffeOptimizer:
        return self._updater.optimizer

    @property
    def scheduler(self) -> LRPolicy:
        return self._updater.scheduler

    def add_callback(
        self, on_start: Callable[[], object], on_gradients_ready: Callable[[], object]
    ) -> None:
        """Call the first before each iteration's passes, and the second before its update."""
        self._callbacks.append((on_start, on_gradients_ready))

    def add_recorder(self, record: Recorder) -> None:
        """Call `record(name, value, iteration)` for each loss, rate and score that is logged."""
        self._recorders.append(record)

    def request_stop(self) -> None:
        """Stop after this iteration. Safe in a signal handler or another thread, on any rank."""
        self._wants_stop = True

    def request_snapshot(self) -> None:
        self._wants_snapshot = True

    # Training

    def solve(self, resume: FilePath | None = None) -> None:
        """Train until `max_iter`, from a solver state if one is given."""
        param = self.param
        self._log(f"Solving {self.net.name}")
        self._log(f"Learning Rate Policy: {param.lr_policy}")
        if resume is not None:
            self._log(f"Restoring previous solver status from {resume}")
            self.restore(resume)
        if param.snapshot_after_train and self.rank == 0:
            self._snapshots.check_coming(
                range(max(param.max_iter, self.iter + 1), param.max_iter + 1)
            )
        self.step(param.max_iter - self.iter)
        self._check_losses()
        if param.snapshot_after_train and not self._is_due(param.snapshot):
            self.snapshot()
        if self._stopped:
            return self._log("Optimization stopped early.")
        if self._is_due(param.display):
            with holding_signals(_PATIENCE):
                self.net.forward_from_to(0, len(self.net.layers) - 1)
            self._losses.add(self.net.loss, self.iter)
            self._log(f"Iteration {self.iter}, loss = {self._record_loss():g}")
            self._check_losses()
        if self._is_due(param.test_interval):
            self._test_all()
        self._log("Optimization Done.")

    def step(self, iterations: int = 1) -> None:
        """Run that many iterations, with their tests and snapshots, whatever `max_iter` is."""
        self._losses.restart()
        self._stopped = False
        if (interval := abs(self.param.snapshot)) and self.rank == 0:
            first = (self.iter // interval + 1) * interval
            self._snapshots.check_coming(range(first, self.iter + iterations + 1, interval))
        if iterations > 0 and not self._under_way:
            _ = self.scheduler  # a bad policy should show before the first test
            self._ranks.broadcast(self._updater.weights())
            self._last_display, self._under_way = (self.iter, time.perf_counter()), True
        for _ in range(iterations):
            self._iterate()
            if self._stopped:
                break

    def _iterate(self) -> None:
        param = self.param
        self.net.clear_param_diffs()
        if self._is_due(param.test_interval) and (self.iter or param.test_initialization):
            self._test_all()
            if self._stopped:
                return
        for on_start, _ in self._callbacks:
            on_start()
        # The passes change BatchNorm's statistics, which are weights too.
        with holding_signals(_PATIENCE):
            self._learn()
            if saved := self._is_due(param.snapshot):
                self._check_losses()
                self.snapshot()
        self._obey_requests(saved)

    def _learn(self) -> None:
        param, net = self.param, self.net
        display = self._is_due(param.display)
        net.debug_info = display and param.debug_info and self.rank == 0
        first, *others = (net.forward_backward() for _ in range(param.iter_size))
        self._losses.add(sum(others, first) / param.iter_size if others else first, self.iter)
        if display:
            self._display()
        if self._ranks.count > 1:
            self._ranks.average(self._updater.gradients())
        for _, on_gradients_ready in self._callbacks:
            on_gradients_ready()
        self.apply_update()
        if display or self.device.type == "cpu":
            self._check_losses()

    def apply_update(self) -> None:
        """Update the weights from the diffs that the net now holds, and add 1 to `iter`."""
        display, scheduler = self._is_due(self.param.display), self.scheduler
        if self.param.lr_policy == "multistep" and scheduler.coming_step != scheduler.current_step:
            self._log(f"MultiStep Status: Iteration {self.iter}, step = {scheduler.coming_step}")
        if display:
            self._log(f"Iteration {self.iter}, lr = {self._record('train/lr', self.lr):g}")
        with holding_signals(), exact(self.device):
            self._updater.update()
        norm, limit = self.optimizer.gradient_norm, self.param.clip_gradients
        if norm is not None and (display or norm.is_cpu) and norm > limit:
            self._log(
                f"Gradient clipping: scaling down gradients (L2 norm {norm:g} > {limit:g}) by "
                f"scale factor {limit / norm:g}"
            )

    def _obey_requests(self, just_saved: bool = False) -> None:
        asked = (self._wants_stop, self._wants_snapshot)
        stop, wanted = self._ranks.largest(*asked)
        if stop:
            self._stopped, self._wants_stop = True, False
        if wanted:
            self._wants_snapshot = False
        if wanted and not just_saved:
            self._check_losses()
            self.snapshot()

    def _is_due(self, interval: int) -> bool:
        return interval != 0 and self.iter % interval == 0

    # Testing

    def test(self, index: int = 0) -> dict[str, Tensor]:
        """Run a test net on the present weights, and return the mean of each output."""
        return self._test(index, interruptible=False)

    def _test_all(self) -> None:
        for index in range(len(self.test_nets)):
            if not self._stopped:
                # The other ranks are already in the next iteration, and hear of requests after it.
                self._test(index, interruptible=self._ranks.count == 1)

    def _test(self, index: int, interruptible: bool) -> dict[str, Tensor]:
        self._log(f"Iteration {self.iter}, Testing net (#{index})")
        net = self.test_nets[index]
        net.share_with(self.net)
        means = MeanOutputs(net)
        for _ in range(self.param.test_iter[index]):
            if interruptible:
                self._obey_requests()
                if self._stopped:
                    self._log("Test interrupted.")
                    return {}
            means.run_batch()
        tag = f"test{index or ''}"
        if self.param.test_compute_loss:
            self._log(f"Test loss: {self._record(f'{tag}/total_loss', means.loss):g}")
        self._log_outputs("Test", tag, net, means.outputs)
        return {name: mean.to(net.dtype) for name, mean in means.outputs.items()}

    # Snapshots

    def snapshot(self) -> str | None:
        """Write the weights and the solver state, and return the state's path. Only rank 0 does."""
        if self.rank:
            return None
        if self._stop_on_divergence and self._updater.has_lost_weights():
            raise DivergenceError(
                f"{self._file.source}: the weights are NaN or infinite at iteration {self.iter}; "
                "lower base_lr or set clip_gradients"
            )
        with holding_signals():
            return self._snapshots.save()

    def restore(self, path: FilePath) -> None:
        """Go on from a solver state, and from the weights that were saved with it."""
        with holding_signals():
            self._snapshots.restore(path)
            self._under_way = False

    # Reporting

    def _display(self) -> None:
        loss, now = self._record_loss(), time.perf_counter()  # in this order, to wait for a GPU
        done, lapse = self.iter - self._last_display[0], now - self._last_display[1]
        self._last_display = (self.iter, now)
        pace = f"{done / (lapse or 1):g} iter/s, {lapse:g}s/{self.param.display} iters"
        self._log(f"Iteration {self.iter} ({pace}), loss = {loss:g}")
        self._log_outputs("Train", "train", self.net, current_outputs(self.net))

    def _log_outputs(self, kind: str, tag: str, net: Net, outputs: dict[str, Tensor]) -> None:
        for number, score in enumerate(scores(net, outputs)):
            self._log(f"    {kind} net output #{number}: {score}")
            if outputs[score.name].numel() == 1:
                self._record(f"{tag}/{score.name}", score.value)

    def _record_loss(self) -> float:
        return self._record("train/total_loss", float(self.loss))  # type: ignore[arg-type]

    def _record(self, name: str, value: float) -> float:
        for record in self._recorders if self.rank == 0 else ():
            record(name, value, self.iter)
        return value

    def _log(self, line: str) -> None:
        if self.rank == 0:
            logger.info("%s", line, stacklevel=2)

    def _check_losses(self) -> None:
        """Report a loss that was not finite. This waits for the device."""
        if (first := self._losses.first_not_finite()) is None:
            return
        text = (
            f"{self._file.source}: the loss became NaN or infinite at iteration {first}; lower "
            "base_lr or set clip_gradients, and check the data and that labels are in range"
        )
        if self._stop_on_divergence and self._updater.has_lost_weights():
            raise DivergenceError(text)
        if not self._warned:
            self._warned = True
            warn(text)


def choose_device(file: SolverFile, given: Device | None) -> Device:
    """Like Caffe's command, take a GPU only where `solver_mode` is written out."""
    param = file.param
    if given is not None:
        return f"cuda:{local_rank()}" if str(given) == "cuda" and under_torchrun() else given
    if param.HasField("solver_mode") and enum_name(param, "solver_mode") == "GPU":
        first = next(iter(param.device_id), 0)
        return gpu_or_cpu(local_rank() if under_torchrun() else first, file.source)
    return "cpu"
