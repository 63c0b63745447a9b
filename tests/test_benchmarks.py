"""The benchmarks compare like with like."""

import pytest
import torch

import torchcaffe
from benchmarks import architectures, gpu
from benchmarks.peer import in_torch_nn

from .support.recording import relative_error
from .support.reference import MODELS, needs_shared

PUBLISHED = {
    architectures.resnet_50: "resnet/ResNet-50-deploy",
    architectures.googlenet: "googlenet/deploy",
    architectures.squeezenet_1_1: "squeezenet-1.1/deploy",
    architectures.mobilenet_v1: "mobilenet/mobilenet_deploy",
    architectures.caffenet: "caffenet/deploy",
}


@needs_shared
@pytest.mark.parametrize("net", PUBLISHED)
def test_our_architectures_have_the_published_weights_shapes(net):
    def shapes(definition):
        model = torchcaffe.load(definition, device="meta")
        return sorted(tensor.shape for tensor in model.parameters() if tensor.dim() > 1)

    published = MODELS / f"definitions/{PUBLISHED[net]}.prototxt"
    assert shapes(architectures.definition(net, 1)) == shapes(published)


@pytest.mark.parametrize("net", [architectures.googlenet, architectures.resnet_50])
def test_the_peer_computes_the_same(net):
    model, x = gpu.load(net, 1, "cpu", "test"), torch.rand(1, 3, 64, 64)
    with torch.no_grad():
        assert relative_error(model(x), in_torch_nn(model)(x).numpy()) < 1e-5
