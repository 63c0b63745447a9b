"""Caffe's training loop."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from os import PathLike
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.devices import Device, usable_device
from ..core.options import listed
from ..core.precision import Precision, chosen_precision, exact
from ..errors import DivergenceError, UsageError, warn
from ..formats.files import FilePath
from ..layers.forks.detection.ssd.results import writing_results
from ..net import Net
from .interrupts import holding_signals
from .losses import Losses
from .optimizers import CaffeOptimizer
from .passes import Passes
from .placement import choose_device
from .randomness import Randomness
from .ranks import Ranks
from .report import Recorder, Report
from .schedule import LRPolicy
from .scores import MeanOutputs
from .settings import NetChoice, SolverFile, SolverLike
from .snapshots import Snapshots
from .starting import initial_weights, weights_files
from .updater import Updater, weights_of

_PATIENCE = 1.0  # seconds, after which a second Ctrl-C ends the passes


class Solver:
    """Trains as Caffe does, from a solver file or a SolverParameter.

    `weights` replaces the file's own. Without `device`, its `solver_mode` decides. Under
    torchrun, or in a process group, the ranks train together, unless `distributed` is false;
    `process_group` narrows them down. With `generator`, the run's random numbers follow from it
    alone, and torch's own are left as they are. `cuda_graphs=False` keeps the passes eager.
    `write_results` lets DetectionOutput write its files during tests. The other options go to
    each Net.
    """

    def __init__(
        self,
        solver: SolverLike | SolverFile,
        weights: FilePath | Sequence[FilePath] | None = None,
        *,
        device: Device | None = None,
        dtype: torch.dtype = torch.float32,
        precision: Precision = "fp32",
        mixed_precision: bool = False,
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        fork_options: Iterable[str] = (),
        allow_python: bool = False,
        distributed: bool = True,
        process_group: "dist.ProcessGroup | None" = None,
        generator: torch.Generator | None = None,
        cuda_graphs: bool = True,
        write_results: bool = False,
        stop_on_divergence: bool = False,
    ) -> None:
        self._file = file = solver if isinstance(solver, SolverFile) else SolverFile(solver)
        self.param = param = file.param
        training, tests = file.nets()
        self.device = usable_device(choose_device(file, device), dtype)
        self._ranks = ranks = Ranks(self.device, distributed, process_group)
        self.rank = ranks.rank
        given = [weights] if isinstance(weights, str | PathLike) else weights
        files = weights_files(param.weights if given is None else given)
        stored = initial_weights(files, file.source)
        fork_options, precision = listed(fork_options), chosen_precision(precision, mixed_precision)

        def build(choice: NetChoice, share: tuple[int, int] = (0, 1)) -> Net:
            tops = {top for layer in choice.definition.message.layer for top in layer.top}
            return Net(
                choice.definition,
                stored,
                input_shapes={n: s for n, s in (input_shapes or {}).items() if n in tops},
                fork_options=fork_options,
                allow_python=allow_python,
                share=share,
                precision=precision,
                device=self.device,
                dtype=dtype,
                **choice.options,
            )

        # The ranks build from one seed, so that they shuffle alike, and then go their own ways.
        self._random = random = Randomness(self.device, generator)
        seed = param.random_seed
        if generator is not None or (seed < 0 and ranks.count > 1):
            (seed,) = ranks.largest(random.draw_seed())
        if seed >= 0:
            random.seed(seed)
        with random.in_use():
            self.net = build(training, (ranks.rank, ranks.count))
            self.test_nets = [build(choice) for choice in tests if ranks.rank == 0]
        if ranks.rank:
            random.seed(seed + ranks.rank)
        for net in self.test_nets:
            net.debug_info = param.debug_info

        self._updater = Updater(file, self.net)
        self._snapshots = Snapshots(file, self.net, self._updater, files)
        self._snapshots.check_names()
        if param.snapshot and ranks.rank == 0:
            self._snapshots.check_writable()
        self._passes, self._write_results = Passes(self.net, ranks, cuda_graphs), write_results
        self._losses = Losses(param.average_loss, self.device)
        self._stop_on_divergence, self._under_way = stop_on_divergence, False
        self._warnings: set[str] = set()
        self._wants_stop = self._wants_snapshot = self._stopped = False
        self._callbacks: list[tuple[Callable[[], object], Callable[[], object]]] = []
        updater = self._updater
        self._report = Report(self.rank, lambda: updater.iteration)
        self._log, self._record = self._report.log, self._report.record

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
        """The update rule, on the net's parameters."""
        return self._updater.optimizer

    @property
    def scheduler(self) -> LRPolicy:
        """The rate policy."""
        return self._updater.scheduler

    @property
    def is_replaying(self) -> bool:
        """Whether the last iteration's passes ran as a CUDA graph."""
        return self._passes.captured is not None and self._passes.captured.is_replaying

    def add_callback(
        self, on_start: Callable[[], object], on_gradients_ready: Callable[[], object]
    ) -> None:
        """Call the first before each iteration's passes, and the second before its update."""
        self._callbacks.append((on_start, on_gradients_ready))

    def add_recorder(self, record: Recorder) -> None:
        """Call `record(name, value, iteration)` for each loss, rate and score that is logged."""
        self._report.recorders.append(record)

    def request_stop(self) -> None:
        """Stop after this iteration. Safe in a signal handler or another thread, on any rank."""
        self._wants_stop = True

    def request_snapshot(self) -> None:
        """Take a snapshot after this iteration. It is as safe as `request_stop`."""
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
            with holding_signals(_PATIENCE), self._random.in_use():
                self.net.forward_from_to(0, len(self.net.layers) - 1)
            self._losses.add(self.net.loss, self.iter)
            self._log(f"Iteration {self.iter}, loss = {self._report.record_loss(self.loss):g}")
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
            self._ranks.broadcast(weights_of(self.net))
            self._report.start_clock()
            self._under_way = True
        for _ in range(iterations):
            self._iterate()
            if self._stopped:
                break

    def _iterate(self) -> None:
        param = self.param
        tests = self._is_due(param.test_interval) and (self.iter or param.test_initialization)
        cleared = bool(self._callbacks)  # they may write to the diffs
        if cleared or tests:  # otherwise nobody can see the zeros
            self.net.clear_param_diffs()
        if tests:
            self._test_all()
            if self._stopped:
                return
        for on_start, _ in self._callbacks:
            on_start()
        # The passes change BatchNorm's statistics, which are weights too.
        with holding_signals(_PATIENCE):
            self._learn(cleared)
            if saved := self._is_due(param.snapshot):
                self._check_losses()
                self.snapshot()
        self._obey_requests(saved)

    def _learn(self, cleared: bool) -> None:
        param, net = self.param, self.net
        display = self._is_due(param.display)
        net.debug_info = display and param.debug_info and self.rank == 0
        with self._random.in_use():
            self._losses.add(self._passes.run(param.iter_size, cleared), self.iter)
        if display:
            self._report.progress(net, self.loss, param.display)
        if display and self._passes.scale:
            self._log(str(self._passes.scale))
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
        if self.param.lr_policy == "plateau":
            self._watch_for_plateau(display)
        if display:
            self._log(f"Iteration {self.iter}, lr = {self._record('train/lr', self.lr):g}")
        with holding_signals(), exact(self.device):
            overflow, self._passes.overflow = self._passes.overflow, None
            self._updater.update(skip=overflow)
        norm, limit = self.optimizer.gradient_norm, self.param.clip_gradients
        if norm is not None and (display or norm.is_cpu) and norm > limit:
            self._log(
                f"Gradient clipping: scaling down gradients (L2 norm {norm:g} > {limit:g}) by "
                f"scale factor {limit / norm:g}"
            )

    def _watch_for_plateau(self, display: bool) -> None:
        scheduler, status = self.scheduler, f"Plateau Status: Iteration {self.iter}"
        if (loss := self.loss) is None:  # a script has run the passes
            loss = self.net.loss.clone()
        self._ranks.broadcast([loss])  # so that all lower their rate together
        before = scheduler.current_step
        scheduler.observe(loss)
        if scheduler.current_step != before:
            self._log(f"{status}, step = {scheduler.current_step}")
        if display and scheduler.plateau.iter_last_event > self.iter - self.param.display:
            self._log(f"{status}, current minimum_loss = {scheduler.plateau.minimum_loss:g}")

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
        """Run a test net on the present weights, and return each output's mean, or its mAP."""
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
        means = MeanOutputs(net, net.outputs if self.param.eval_type == "detection" else ())
        for _ in range(self.param.test_iter[index]):
            if interruptible:
                self._obey_requests()
                if self._stopped:
                    self._log("Test interrupted.")
                    return {}
            with self._random.in_use(), writing_results() if self._write_results else nullcontext():
                means.run_batch()
        tag = f"test{index or ''}"
        if self.param.test_compute_loss:
            self._log(f"Test loss: {self._record(f'{tag}/total_loss', means.loss):g}")
        self._report.outputs("Test", tag, net, means.outputs)
        precisions = means.precisions(self.param.ap_version)
        self._report.detections(tag, precisions, self.param.show_per_class_result)
        results = {name: torch.tensor(found.mean) for name, found in precisions.items()}
        return {name: x.to(self.device, net.dtype) for name, x in (means.outputs | results).items()}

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

    # Divergence

    def _check_losses(self) -> None:
        """Report a loss that was not finite. This waits for the device."""
        advice = (
            "lower base_lr or set clip_gradients, and check the data and that labels are in range"
        )
        if stalled := bool(self._passes.scale and self._passes.scale.is_exhausted()):
            fault = "float16 overflows at any loss scale, so every update is skipped"
            advice = f"use the precision bf16, or {advice}"
        elif (first := self._losses.first_not_finite()) is not None:
            fault = f"the loss became NaN or infinite at iteration {first}"
        else:
            return
        text = f"{self._file.source}: {fault}; {advice}"
        if self._stop_on_divergence and (stalled or self._updater.has_lost_weights()):
            raise DivergenceError(text)
        if text not in self._warnings:
            self._warnings.add(text)
            warn(text)
