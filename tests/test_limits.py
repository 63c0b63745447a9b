"""Past a limit a file is refused, under a cap on memory and time. Below it, depth is no bar."""

import copy
import pickle
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import converters, formats
from torchcaffe.core import limits
from torchcaffe.formats.solver_state import read_solver_state

from .support.nets import conv, fc, inputs, layer, residual_net, write
from .support.recording import relative_error
from .support.reference import full_only, needs_caffe, record

CAPPED = """
import resource, sys, torchcaffe, torchcaffe.module
from torchcaffe.cli import main
with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for files in sys.argv[1:]:
    assert main(["convert", *files.split(), "-o", "out.pt"]) == 1
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
@pytest.mark.slow
def test_what_is_past_a_limit_is_refused_before_allocating(tmp_path):
    x, wide = inputs(x=(1, 40_000)), [fc("x", f"y{i}", 40_000) for i in range(3)]
    nets = {
        "size": ("#" * limits.MAX_TEXT_BYTES + x, "limit of 32 MB"),
        "nesting": (x + "layer { " + "a { " * 100_000, "nested past the limit of 32"),
        "layers": (x + layer("ReLU", "x", "x") * limits.MAX_LAYERS, "limit of 50000 layers"),
        "blob": (inputs(x=(2**16, 2**16)) + fc(), "past a blob's limits"),
        "axes": (inputs(x=(1,) * 33) + fc(), "33 axes is past"),
        "parameters": (x + "".join(wide), "past the limit of 4294967296"),
        "memory": (x + wide[0], "does not fit in memory"),
    }
    for name, (text, _) in nets.items():
        write(tmp_path, text, name=name)
    with h5py.File(tmp_path / "hollow.h5", "w") as file:
        file.create_dataset("data/y0/0", (40_000, 40_000), "f4", chunks=True)
    cases = {name: words for name, (_, words) in nets.items()}
    cases |= {"memory hollow.h5": "past the limit for its size", "/dev/zero": "binary file"}
    command = [sys.executable, "-c", CAPPED, *cases]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for words, error in zip(cases.values(), done.stderr.split("error: ")[1:], strict=True):
        assert words in error


@pytest.mark.parametrize("read", [formats.read_weights, formats.read_blob, read_solver_state])
def test_a_binary_file_past_2_gb_is_not_read(read, scratch):
    with (scratch / "sparse").open("wb") as file:
        file.truncate(limits.MAX_MESSAGE_BYTES + 1)
    with pytest.raises(torchcaffe.FormatError, match="sparse: it is past the limit of 2 GB"):
        read(scratch / "sparse")


@pytest.mark.slow
def test_a_net_deeper_than_the_recursion_limit(tmp_path):
    prototxt = write(tmp_path, residual_net(sys.getrecursionlimit() + 500))
    net, x = torchcaffe.Net(prototxt), torch.rand(1, 4, 8, 8)
    net.save(tmp_path / "net.caffemodel")
    (want,) = net.forward(b0=x).values()
    converters.convert(prototxt, tmp_path / "net.caffemodel", tmp_path / "net.pt")
    model = pickle.loads(pickle.dumps(copy.deepcopy(torchcaffe.load(prototxt))))
    model.load_state_dict(torch.load(tmp_path / "net.pt"))
    got = model(x)
    got.sum().backward()
    assert model.c0.weight.grad.any()
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torchcaffe.optimize(model)(x), want, rtol=1e-4, atol=1e-4)


def resnet_1001():
    """The pre-activation net for CIFAR: three stages of 111 bottlenecks."""

    def activate(bottom, top):
        scale = layer("Scale", top, top, "scale_param { bias_term: true }", f"{top}/scale")
        return layer("BatchNorm", bottom, top) + scale + layer("ReLU", top, top, name=f"{top}/relu")

    def convolve(bottom, top, outputs, kernel, stride=1):
        sizes = f"kernel_size: {kernel} pad: {kernel // 2} stride: {stride}"
        return conv(bottom, top, f"num_output: {outputs} {sizes} bias_term: false")

    parts, x = [inputs(data=(1, 3, 32, 32)), convolve("data", "stem", 16, 3)], "stem"
    for width, first_stride in ((16, 1), (32, 2), (64, 2)):
        for block in range(111):
            y, top, stride = x, f"res{width}_{block}", 1 if block else first_stride
            for i, sizes in enumerate([(width, 1, stride), (width, 3), (4 * width, 1)]):
                parts += [
                    activate(y, f"{top}/a{i}"),
                    convolve(f"{top}/a{i}", f"{top}/c{i}", *sizes),
                ]
                y = f"{top}/c{i}"
            if not block:
                x = f"{top}/shortcut"
                parts.append(convolve(f"{top}/a0", x, 4 * width, 1, stride))
            parts.append(layer("Eltwise", f"{x} {y}", top))
            x = top
    pool = layer("Pooling", "last", "pool", "pooling_param { pool: AVE global_pooling: true }")
    return [*parts, activate(x, "last"), pool, fc("pool", "score", 10)]


@needs_caffe
@full_only
def test_resnet_1001_matches_caffe(scratch, record_property):
    prototxt, weights = write(scratch, *resnet_1001()), scratch / "net.caffemodel"
    recorded = np.load(record(scratch, prototxt=prototxt, save=weights, params=False))
    model, x = torchcaffe.load(prototxt, weights, strict=True), torch.tensor(recorded["in/data"])
    results = [torchcaffe.Net(prototxt, weights).forward(data=x)["score"], model(x)]
    results.append(torchcaffe.optimize(model)(x))
    error = max(relative_error(y, recorded["data/score"]) for y in results)
    record_property("relative_error", error)
    assert error <= 1e-4
