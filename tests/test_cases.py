"""The recorded cases, through every way in."""

import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchcaffe

from .support.recording import (
    CASE_NAMES,
    CASES,
    IGNORE_FALSE_GRADIENTS,
    Recording,
    as_dict,
    assert_close,
    in_channels_last,
)
from .support.reference import SHARED, needs_shared, sampled

# Caffe's need-backward rules decide these gradients, where the module has autograd's.
NEED_BACKWARD_CASES = {"net/frozen_and_side_branch"}
# Filter's shapes depend on its values.
STATIC_CASES = [name for name in CASE_NAMES if name != "shape/filter"]

pytestmark = pytest.mark.filterwarnings(IGNORE_FALSE_GRADIENTS)


@pytest.mark.parametrize("pinned", [False, True], ids=["unread", "pinned"])
@pytest.mark.parametrize("name", CASE_NAMES)
def test_net(name, pinned, device):
    Recording.of_case(name).replay_net(device, pinned)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_module_gives_every_blob(name, device):
    Recording.of_case(name).replay_module_blobs(device)


@pytest.mark.parametrize("name", sorted(set(CASE_NAMES) - NEED_BACKWARD_CASES))
def test_module_gradients(name, device):
    Recording.of_case(name).replay_module(device)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_every_kernel_and_layout(name, kernels):
    case = Recording.of_case(name)
    case.replay_net()
    case.replay_optimized()
    if name not in NEED_BACKWARD_CASES:
        case.replay_module(wrap=in_channels_last)


@pytest.mark.parametrize("name", sampled(sorted(set(STATIC_CASES) - NEED_BACKWARD_CASES), 8))
@pytest.mark.slow
def test_compiles_as_one_graph(name):
    torch.compiler.reset()
    Recording.of_case(name).replay_module(
        wrap=lambda model: torch.compile(model, fullgraph=True, backend="aot_eager")
    )


@pytest.mark.parametrize("name", sampled(CASE_NAMES, 120))
@pytest.mark.slow
def test_the_optimized_copy_compiles(name, compiler):
    Recording.of_case(name).replay_optimized(compile=True)


@pytest.mark.parametrize("name", sampled(STATIC_CASES, 3))
@pytest.mark.slow
def test_exports(name):
    case = Recording.of_case(name)
    model = case.module(outputs=list(case.arrays["data"]))
    inputs = tuple(case.inputs(model))
    results = as_dict(model, torch.export.export(model, inputs).module()(*inputs))
    for blob, value in case.arrays["data"].items():
        assert_close(results[blob], value, blob)


class DeviceLog(TorchDispatchMode):
    """Collects the devices of every operator's tensors. CPU scalars go with any device."""

    def __init__(self):
        super().__init__()
        self.devices = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, torch.Tensor)]
        self.devices.update(tensor.device.type for tensor in tensors if tensor.dim())
        return result


@pytest.mark.parametrize("name", STATIC_CASES)
def test_no_layer_leaves_its_device(name):
    """A meta tensor has no values, so this also shows that nothing is read back to the host."""
    case = Recording.of_case(name)
    net, model = case.net(device="meta"), case.module(device="meta")
    inputs = [
        torch.empty(s, device="meta", requires_grad=True) for s in model.input_shapes.values()
    ]
    with DeviceLog() as log:
        net.forward()
        if case.backward:
            net.backward()
        results = as_dict(model, model(*inputs))
        terms = [result.sum() for result in results.values() if result.requires_grad]
        if terms:
            sum(terms).backward()
    assert log.devices == {"meta"}
    assert [blob.data.shape for blob in net.blobs.values()] == [
        value.shape for value in case.arrays["data"].values()
    ]


def test_every_type_in_caffe_1_0_has_a_case():
    texts = "".join(path.read_text() for path in CASES.glob("*/*.prototxt"))
    ours = [n for n, kind in torchcaffe.layer_types().items() if kind.comes_from == "stock"]
    # Two are newer than Caffe 1.0, and HDF5Output has no top to record.
    assert [name for name in ours if f'"{name}"' not in texts] == ["Clip", "HDF5Output", "Swish"]


@needs_shared
def test_replay_tool_passes_through_import_caffe():
    command = [sys.executable, SHARED / "tools/replay_cases.py", SHARED / "cases"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.endswith(" passed, 0 failed\n"), done.stdout + done.stderr
