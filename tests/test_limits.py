"""Past a limit a file is refused, under a cap on memory and time. Below it, depth is no bar."""

import copy
import pickle
import subprocess
import sys

import h5py
import pytest
import torch

import torchcaffe
from torchcaffe import converters, limits

from .support.nets import fc, inputs, layer, residual_net, write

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
