"""`to_caffe` on a stock form writes weights for the prototxt that it came from."""

import numpy as np
import pytest
import torch
from torch import nn

import torchcaffe
from torchcaffe import converters, to_torch
from torchcaffe.formats import read_weights

from ..support.nets import conv, fc, inputs, layer, write
from ..support.recording import assert_close
from ..support.reference import needs_caffe, record

FILLER = 'weight_filler { type: "gaussian" std: 0.3 }'
NET = [
    inputs(x=(2, 3, 6, 6)),
    conv("x", "c", "num_output: 4 kernel_size: 3", "conv/1"),
    layer("BatchNorm", "c", "c", name="bn1"),
    layer("Scale", "c", "c", "scale_param { bias_term: true }", "scale1"),
    layer("PReLU", "c", "c", name="prelu"),
    layer(
        "InnerProduct",
        "c",
        "t",
        f"inner_product_param {{ num_output: 5 transpose: true {FILLER} }}",
    ),
    fc("t", "y", 3),
]
SEQUENCE = [
    inputs(x=(4, 2, 3), cont=(4, 2), s=(2, 2)),
    layer("LSTM", "x cont s", "h", f"recurrent_param {{ num_output: 3 {FILLER} }}"),
    layer("RNN", "h cont", "y", f"recurrent_param {{ num_output: 2 {FILLER} }}"),
]


def tuned(prototxt, *given):
    plain = to_torch(torchcaffe.load(prototxt)).train()
    optimizer = torch.optim.SGD(plain.parameters(), 0.001)
    for _ in range(3):
        optimizer.zero_grad()
        (plain(*given) - 1).square().mean().backward()
        optimizer.step()
    return plain.eval()


def written(plain, given, folder):
    converters.to_caffe(plain, given, folder / "new.prototxt", folder / "new.caffemodel")
    return folder / "new.caffemodel"


def names_in(weights):
    return [stored.name for stored in read_weights(weights).layers if stored.blobs]


@needs_caffe
@pytest.mark.parametrize("parts", [NET, SEQUENCE], ids=["picture", "sequence"])
def test_real_caffe_loads_tuned_weights_with_the_original_prototxt(parts, tmp_path):
    prototxt = write(tmp_path, *parts)
    given = {name: torch.randn(s) for name, s in torchcaffe.load(prototxt).input_shapes.items()}
    if "cont" in given:
        given["cont"] = torch.tensor([[0.0, 0], [1, 1], [1, 0], [1, 1]])
    plain = tuned(prototxt, *given.values())
    weights = written(plain, tuple(given.values()), tmp_path)
    np.savez(tmp_path / "in.npz", **{name: x.numpy() for name, x in given.items()})
    found = np.load(
        record(tmp_path, prototxt=prototxt, weights=weights, inputs=tmp_path / "in.npz")
    )
    assert_close(plain(*given.values()), found["data/y"])


def test_a_swapped_head_and_synced_norms_keep_caffes_names(tmp_path):
    x = torch.randn(2, 3, 6, 6)
    plain = nn.SyncBatchNorm.convert_sync_batchnorm(tuned(write(tmp_path, *NET), x)).eval()
    plain.y = nn.Linear(5, 7)
    weights = written(plain, x, tmp_path)
    assert names_in(weights) == ["conv/1", "bn1", "scale1", "prelu", "t", "y"]
    resized = write(tmp_path, *NET[:-1], fc("t", "y", 7), name="seven.prototxt")
    torch.testing.assert_close(torchcaffe.load(resized, weights)(x), plain(x))


@pytest.mark.slow
def test_other_changes_are_converted_and_the_rest_keeps_its_names(tmp_path):
    x = torch.randn(2, 3, 6, 6)
    plain = tuned(write(tmp_path, *NET), x)
    plain.prelu, plain.conv_1.dilation, plain.conv_1.padding = nn.Tanh(), (2, 2), (1, 1)
    weights = written(plain, x, tmp_path)
    assert names_in(weights)[1:] == ["bn1", "scale1", "t", "y"]
    torch.testing.assert_close(torchcaffe.load(tmp_path / "new.prototxt", weights)(x), plain(x))


def test_the_original_files_are_not_replaced(tmp_path):
    prototxt = write(tmp_path, *NET)
    with pytest.raises(torchcaffe.UsageError, match="net.prototxt"):
        plain = to_torch(torchcaffe.load(prototxt))
        converters.to_caffe(plain, torch.randn(2, 3, 6, 6), prototxt, tmp_path / "w.caffemodel")
