"""One process for each GPU of `-gpu 0,1`."""

import argparse
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessExitedException, start_processes

from ..core.allocator import tune_allocator
from ..solvers import ranks
from . import run_reporting

Work = Callable[[argparse.Namespace, torch.device], int]


def run_ranks(work: Work, args: argparse.Namespace, devices: Sequence[torch.device]) -> int:
    """Rank 0 gets this process's SIGINT and SIGHUP. When one rank fails, the rest are ended."""
    ranks.require_distributed()
    with ExitStack() as stack:
        store = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "store"
        processes = start_processes(
            _run_rank, (work, args, devices, store), len(devices), join=False
        )
        for name in ("SIGINT", "SIGHUP"):
            if number := getattr(signal, name, None):
                before = signal.signal(number, lambda sent, _: os.kill(processes.pids()[0], sent))
                stack.callback(signal.signal, number, before)
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _exit))
        for process in processes.processes:
            stack.callback(process.kill)
        try:
            while not processes.join():
                pass
        except ProcessExitedException as error:
            if error.exit_code != 1:  # with 1, the rank has said why
                raise ChildProcessError(_describe(error)) from None
            return 1
    return 0


def _describe(error: ProcessExitedException) -> str:
    if not error.signal_name:
        return f"rank {error.error_index} exited with code {error.exit_code}"
    text = f"rank {error.error_index} was ended by {error.signal_name}"
    hint = "; the system sends that when memory runs out, so try a smaller batch"
    return text + hint * (error.signal_name == "SIGKILL")


def _exit(number: int, frame: object) -> None:
    sys.exit(128 + number)


def _run_rank(
    rank: int, work: Work, args: argparse.Namespace, devices: Sequence[torch.device], store: Path
) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // len(devices)))
    tune_allocator()
    # Not as a file:// address, whose percent-encoding torch does not undo.
    meeting = dist.FileStore(str(store), len(devices))  # type: ignore[attr-defined]
    ranks.join(devices[rank], store=meeting, rank=rank, world_size=len(devices))
    if code := run_reporting("train", lambda: work(args, devices[rank])):
        sys.exit(code)
    dist.destroy_process_group()
