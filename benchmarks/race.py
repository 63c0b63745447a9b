"""Has runners take turns at one job, once their results agree."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from tests.support.reference import CAFFE, OPENCV4, ROOT

PEERS = ("Caffe", "OpenCV 4", "ONNX Runtime", "torch.nn")
TURN_SECONDS = 0.1
WARM_UP_SECONDS = 2
REST_SECONDS = 0.05  # for the last runner's threads to stop spinning


@contextmanager
def worker(name, runner, job):
    """A function that calls a method of worker.Worker, in the environment that `name` needs."""
    variables = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    python, script = [sys.executable, "-m"], "benchmarks.worker"
    if name == "Caffe":
        python, script = [CAFFE / "bin/python", "-I"], Path(__file__).with_name("worker.py")
    elif name == "OpenCV 4":
        variables["PYTHONPATH"] = str(OPENCV4)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*python, script], cwd=ROOT, env=variables, stderr=log, **pipes) as child,
    ):

        def call(*request):
            print(json.dumps(request, default=str), file=child.stdin, flush=True)
            if not (reply := child.stdout.readline()):
                log.seek(0)
                raise SystemExit(f"{name} failed:\n{log.read()[-3000:]}")
            return json.loads(reply)

        call("start", runner, job)
        yield call


def race(runners, job, rounds, checked_call=1, view=np.ravel, best_turn=False):
    """Each runner's median time, in ms. `runners` maps a name to a runner and its settings.

    With `best_turn` only the quickest turn counts, as other work can double small times.
    """
    with ExitStack() as stack:
        workers, result, first = {}, Path(job["folder"]) / "result.npy", None
        for name, (runner, settings) in runners.items():
            workers[name] = stack.enter_context(worker(name, runner, job | settings))
            workers[name]("save", result, checked_call)
            values = view(np.load(result))
            first = values if first is None else first
            error = np.abs(values - first).max() / np.abs(first).max()
            if not error <= settings.get("tolerance", 1e-4):
                raise SystemExit(f"{job['title']}: {name} is {error:.1e} from the first runner")
            workers[name]("warm_up", WARM_UP_SECONDS)
        times = {name: [] for name in workers}
        for _ in range(rounds):
            for name, call in workers.items():
                time.sleep(REST_SECONDS)
                times[name].append(call("times", TURN_SECONDS))
    if best_turn:
        return {name: 1000 * min(map(statistics.median, turns)) for name, turns in times.items()}
    return {name: 1000 * float(np.median(np.concatenate(turns))) for name, turns in times.items()}


def first_call_costs(runners, job, rounds):
    """The median seconds and added bytes of each runner's first call, in fresh processes."""
    costs = {name: [] for name in runners}
    for _ in range(rounds):
        for name, (runner, settings) in runners.items():
            with worker(name, runner, job | settings) as call:
                costs[name].append(call("cost"))
    return {name: np.median(found, 0) for name, found in costs.items()}
