"""`torchcaffe train`."""

import argparse
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.distributed as dist

from ..core.extras import require
from ..errors import UsageError
from ..log import logger
from ..solvers import Solver
from ..solvers.placement import choose_device
from ..solvers.ranks import in_group, local_rank, own_rank, under_torchrun
from ..solvers.settings import SolverFile
from . import caffe_flags, launch
from .glog import caffe_log
from .progress import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    optional = "weights snapshot gpu level stage sigint_effect sighup_effect"
    caffe_flags.add_caffe_flags(parser, "solver", optional)
    caffe_flags.add_net_flags(parser)
    caffe_flags.add_flag(parser, "tensorboard", metavar="DIR", help="record the curves there")
    parser.add_argument(
        "--cuda-graphs",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="on a GPU, replay forward and backward as one graph",
    )


def run(args: argparse.Namespace) -> int:
    if args.snapshot and args.weights:
        raise UsageError("give -snapshot to resume or -weights to fine-tune, but not both")
    if not args.gpu:
        return train(args, None)
    devices = caffe_flags.chosen_devices(args.gpu)
    if under_torchrun() and devices[0].type == "cuda":
        if local_rank() >= len(devices):
            raise UsageError("under torchrun, -gpu must list a GPU for each process on the machine")
        return train(args, devices[local_rank()])
    if len(devices) == 1:
        return train(args, devices[0])
    logger.info("Using GPUs %s", ", ".join(str(device.index) for device in devices))
    return launch.run_ranks(train, args, devices)


def train(args: argparse.Namespace, device: torch.device | None) -> int:
    """One rank's whole run."""
    file = SolverFile(args.solver)
    file.param.train_state.level = args.level
    file.param.train_state.stage.extend(caffe_flags.stages(args))
    weights = [] if args.snapshot else args.weights or None
    with ExitStack() as stack:
        stack.enter_context(caffe_log(args, keep_copy=own_rank() == 0))
        if not in_group():
            stack.callback(_leave_group)
        options = caffe_flags.net_flags(args) | {"cuda_graphs": args.cuda_graphs}
        device = torch.device(choose_device(file, device))
        solver = Solver(
            file, weights, device=device, write_results=True, stop_on_divergence=True, **options
        )
        stack.enter_context(_obeying_signals(solver, args))
        if solver.rank == 0:
            caffe_flags.log_device(solver.device)
            caffe_flags.warn_of_inputs(solver.net, args.solver)
            stack.enter_context(progress_bar(solver))
            if args.tensorboard:
                writer = require("torch.utils.tensorboard", "tensorboard").SummaryWriter
                solver.add_recorder(stack.enter_context(writer(args.tensorboard)).add_scalar)
        solver.solve(args.snapshot or None)
    return 0


def _leave_group() -> None:
    if in_group():
        dist.destroy_process_group()


@contextmanager
def _obeying_signals(solver: Solver, args: argparse.Namespace) -> Iterator[None]:
    effects = {
        "stop": solver.request_stop,
        "snapshot": solver.request_snapshot,
        "none": lambda: None,
    }
    chosen = {"SIGINT": args.sigint_effect, "SIGHUP": args.sighup_effect}
    with ExitStack() as stack:
        for name, effect in chosen.items():
            if hasattr(signal, name) and threading.current_thread() is threading.main_thread():
                number = getattr(signal, name)
                before = signal.signal(number, lambda *_, act=effects[effect]: act())
                stack.callback(signal.signal, number, before)
        yield
