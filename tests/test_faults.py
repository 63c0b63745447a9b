"""A full disk, other threads, and other libraries in the process. scripts/stress goes further."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchcaffe

from .support.nets import define, fc, inputs, residual_net, write

FULL_DISK = """
import resource, signal, sys
from torchcaffe.cli import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for output in sys.argv[1:]:
    assert main(["convert", "net.prototxt", "weights", "-o", output]) == 1
"""
SETTINGS = """
import os, warnings, torch

def settings():
    backends = torch.backends
    return (
        torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads(),
        torch.is_grad_enabled(), torch.is_anomaly_enabled(), torch.get_rng_state().tolist(),
        torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision(),
        backends.cudnn.benchmark, backends.cudnn.deterministic, backends.cudnn.allow_tf32,
        backends.mkldnn.enabled, float(torch.tensor(1e-40) * 1), dict(os.environ),
    )

before = settings()
import caffe, torchcaffe
from torchcaffe import *
assert settings() == before
"""
OTHER_SCHEMA = """
from google.protobuf import descriptor_pb2, descriptor_pool

file = descriptor_pb2.FileDescriptorProto(name="caffe.proto", package="caffe")
file.message_type.add(name="NetParameter").field.add(name="other", number=1, type=5, label=1)
descriptor_pool.Default().AddSerializedFile(file.SerializeToString())

import torch, torchcaffe
from caffe.proto import caffe_pb2

assert caffe_pb2.NetParameter(name="net").name == "net"
assert torchcaffe.load("net.prototxt", "weights")(torch.ones(1, 200)).shape == (1, 200)
"""


@pytest.fixture
def python(tmp_path):
    torchcaffe.Net(write(tmp_path, inputs(x=(1, 200)), fc(outputs=200))).save(tmp_path / "weights")

    def run(*arguments):
        command = [sys.executable, "-c", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
@pytest.mark.slow
def test_converting_onto_a_full_disk_leaves_the_old_files(python, tmp_path):
    pytest.importorskip("safetensors")
    pytest.importorskip("onnxscript")
    outputs = [f"old.{kind}" for kind in ("caffemodel", "h5", "pt", "safetensors", "pt2", "onnx")]
    for name in outputs:
        (tmp_path / name).write_text("precious")
    errors = python(FULL_DISK, *outputs)
    for name in outputs:
        assert (tmp_path / name).read_text() == "precious"
        assert f"error: {name}: " in errors
    assert len(list(tmp_path.iterdir())) == 2 + len(outputs)


@pytest.mark.slow
def test_importing_changes_none_of_torchs_settings(python):
    assert python(SETTINGS) == ""


@pytest.mark.slow
def test_we_load_beside_another_caffe_pb2(python):
    assert python(OTHER_SCHEMA) == ""


@pytest.mark.parametrize("optimized", [False, True])
def test_threads_share_a_module(optimized, kernels, device):
    model = torchcaffe.load(define(residual_net(20)), device=device)
    model = torchcaffe.optimize(model) if optimized else model
    batches = [torch.randn(1 + size % 3, 4, size, 9, device=device) for size in range(5, 12)]
    run, interval = torch.no_grad()(model.__call__), sys.getswitchinterval()
    want = list(map(run, batches))
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            got = list(pool.map(run, batches * 20))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(got, want * 20)
