"""One runner on one job, in a process of its own. Real Caffe's Python 3.7 runs this file too.

A runner prepares its job and returns a function that does the timed work once. Each line on stdin
calls a method of Worker, and gets one line back.
"""

import ctypes
import importlib
import json
import os
import re
import sys
import time
from pathlib import Path

import numpy as np


def pycaffe(job):
    """Whichever `caffe` this Python has."""
    import caffe

    net, x = caffe.Net(job["prototxt"], caffe.TEST, weights=job["weights"]), np.load(job["input"])

    def run():
        net.blobs[net.inputs[0]].data[...] = x
        return net.forward()[job["output"]]

    return run


def opencv(job):
    dnn = importlib.import_module(job.get("dnn", "cv2.dnn"))
    net, x = dnn.readNetFromCaffe(job["prototxt"], job["weights"]), np.load(job["input"])

    def run():
        net.setInput(x)
        return net.forward(job["last_layer"])

    return run


def onnx_runtime(job):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(job["onnx"], options)
    feed = {session.get_inputs()[0].name: np.load(job["input"])}
    return lambda: session.run([job["output"]], feed)[0]


def module(job):
    import torch

    import torchcaffe

    model, x = torchcaffe.load(job["prototxt"], job["weights"]), torch.tensor(np.load(job["input"]))
    if job.get("torch_nn"):
        from benchmarks.peer import in_torch_nn

        model = in_torch_nn(model)
        if job.get("is_chain"):  # which needs no look-up of each layer
            model = torch.nn.Sequential(*model.children())
    if "optimize" in job:
        dtype = getattr(torch, job.get("dtype", "float32"))
        model = torchcaffe.optimize(model, compile=job["optimize"] == "compile", dtype=dtype)

    def run():
        with torch.no_grad():
            result = model(x)
        return result[job["output"]] if isinstance(result, dict) else result

    return run


def net(job):
    import torch

    import torchcaffe

    net, x = torchcaffe.Net(job["prototxt"], job["weights"]), torch.tensor(np.load(job["input"]))
    return lambda: net.forward({net.inputs[0]: x})[job["output"]]


def solver(job):
    import caffe

    solver = caffe.get_solver(job["solver"])
    solver.net.copy_from(job["weights"])
    for name in solver.net.inputs:
        solver.net.blobs[name].data[...] = np.load(job["batch"])[name]

    def step():
        solver.step(1)
        return solver.net.blobs[job["output"]].data

    return step


def torch_loop(job):
    import torch

    import torchcaffe
    from benchmarks.peer import in_torch_nn, training_step

    batch = {name: torch.tensor(values) for name, values in np.load(job["batch"]).items()}
    shapes = {name: values.shape for name, values in batch.items()}
    model = torchcaffe.load(job["prototxt"], job["weights"], phase="train", input_shapes=shapes)
    model = in_torch_nn(model) if job.get("torch_nn") else model
    if job.get("channels_last"):
        model = model.to(memory_format=torch.channels_last)
        batch["data"] = batch["data"].to(memory_format=torch.channels_last)
    step = training_step(model, batch["data"], batch["label"])
    return lambda: step()[job["output"]].detach()


def pycaffe_loading(job):
    import caffe

    return lambda: caffe.Net(job["prototxt"], caffe.TEST, weights=job["weights"])


def module_loading(job):
    from torchcaffe import load

    return lambda: load(job["prototxt"], job["weights"])


class Worker:
    def start(self, runner, job):
        self.run = globals()[runner](job)
        # The other peers keep their buffers from call to call by themselves.
        if "torchcaffe" in sys.modules and not job.get("untuned"):
            sys.modules["torchcaffe"].tune_allocator()

    def save(self, path, calls):
        """Write the result of the last of so many calls."""
        for _ in range(calls):
            result = self.run()
        np.save(path, np.asarray(result))

    def warm_up(self, seconds):
        """Until the heap has stopped growing, which takes a few calls."""
        end = time.perf_counter() + seconds
        for _ in range(6):
            if time.perf_counter() < end:
                self.run()

    def times(self, seconds):
        """The times of calls that together take about that long, after one to warm up."""
        self.run()
        found = []
        while sum(found) < seconds:
            start = time.perf_counter()
            self.run()
            found.append(time.perf_counter() - start)
        return found

    def cost(self):
        """One call's seconds, and how many bytes it added to the process at its peak."""
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = resident("VmRSS"), time.perf_counter()
        self.kept = self.run()
        return time.perf_counter() - start, resident("VmHWM") - before


def resident(field):
    return 1024 * int(re.search(field + r":\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    worker, replies = Worker(), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # some runners print
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), file=replies, flush=True)
