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

from ..solvers import ranks
from . import run_reporting

Work = Callable[[argparse.Namespace, torch.device], int]


def run_ranks(work: Work, args: argparse.Namespace, devices: Sequence[torch.device]) -> int:
    """Rank 0 gets this process's SIGINT and SIGHUP. When one rank fails, the rest are ended."""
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
        except ProcessExitedException:
            return 1  # the rank has said why
    return 0


def _exit(number: int, frame: object) -> None:
    sys.exit(128 + number)


def _run_rank(
    rank: int, work: Work, args: argparse.Namespace, devices: Sequence[torch.device], store: Path
) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // len(devices)))
    ranks.join(devices[rank], init_method=store.as_uri(), rank=rank, world_size=len(devices))
    if code := run_reporting("train", lambda: work(args, devices[rank])):
        sys.exit(code)
    dist.destroy_process_group()
