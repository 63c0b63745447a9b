"""A training step off the CPU launches and moves about as much as one in torch.nn."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchcaffe
from benchmarks import architectures, gpu
from benchmarks.peer import in_torch_nn, training_step

LAUNCH_NOTHING = ("empty", "_unsafe_view", "set_", "resize_")


class Launches(TorchDispatchMode):
    """On the meta device, which takes the paths of a GPU."""

    kernels = bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        touched = [x for x in tree_leaves((args, kwargs, result)) if getattr(x, "is_meta", False)]
        if touched and not (op.is_view or any(word in op.__name__ for word in LAUNCH_NOTHING)):
            self.kernels += 1
            self.bytes += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in touched)
        return result


def second_step(step):
    step()
    with Launches() as launches:
        step()
    return launches


@pytest.mark.slow
def test_resnet_50_takes_at_most_a_quarter_more():
    net = architectures.definition(architectures.resnet_50, 64, training=True)
    model = torchcaffe.load(net, phase="train", device="meta")
    data, label = (torch.empty(shape, device="meta") for shape in model.input_shapes.values())
    solver = gpu.solver_of(net, model, data, label, "fp32")
    peer = second_step(training_step(in_torch_nn(model), data, label))
    assert peer.kernels < 600
    for step in (training_step(model, data, label), lambda: solver.step(1)):
        ours = second_step(step)
        assert ours.kernels <= 1.25 * peer.kernels and ours.bytes <= 1.25 * peer.bytes
