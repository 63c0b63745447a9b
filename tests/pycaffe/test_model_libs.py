"""The digests are those of the nets that the SSD fork's own builders write for these calls."""

import hashlib

import pytest
from google.protobuf import text_format

import caffe
from caffe import layers as L
from caffe import model_libs as lib

from ..support.nets import write

SIZES = {"min_sizes": [10, [20, 21]], "max_sizes": [30, []], "aspect_ratios": [2, [2, 3]]}


def ssd300(net):
    net.data, net.label = lib.CreateAnnotatedDataLayer("db", transform_param={"mirror": True})
    lib.VGGNetBody(net, "data", fully_conv=True, reduced=True, dilated=True, dropout=False)
    options = {"normalizations": [20, -1], "steps": [8, 16], "use_batchnorm": False, "clip": False}
    lib.CreateMultiBoxHead(net, "data", 21, ["conv4_3", "fc7"], **dict(options, **SIZES))


def other_head(net):
    net.half = L.Pooling(net.data, kernel_size=2, stride=2)
    options = {"inter_layer_depth": [0, 4], "share_location": False, "flip": False, "eps": 0.1}
    options.update(SIZES, img_height=8, img_width=6, conf_postfix="_voc", lr_mult=2)
    return lib.CreateMultiBoxHead(net, "data", 3, ["data", "half"], True, **options)


NETS = {
    "ssd300": ssd300,
    "head": other_head,
    "vgg": lambda net: lib.VGGNetBody(net, "data", freeze_layers=["fc6", "x"], dilate_pool4=True),
    "zf": lambda net: lib.ZFNetBody(net, "data", fully_conv=True, dilated=True, need_fc8=True),
    "resnet101": lambda net: lib.ResNet101Body(net, "data", False, True, use_global_stats=True),
    "resnet152": lambda net: lib.ResNet152Body(net, "data"),
    "inception": lambda net: lib.InceptionV3Body(net, "data", True),
}
DIGESTS = {
    "ssd300": "b93926bae2b93ac2",
    "head": "cd2b2f9e51374c3b",
    "vgg": "8133e52e5aae4ac0",
    "zf": "76b5083cd13d1050",
    "resnet101": "e8e914ba3441d817",
    "resnet152": "6d4b132a9fe016b4",
    "inception": "552ac5eb25710e01",
}


def start():
    net = caffe.NetSpec()
    net.data = L.Input(shape={"dim": [1, 3, 8, 6]})
    return net


def digest(net):
    """Whatever the order of each layer's fields."""
    layers = [
        [*layer.bottom, *sorted(text_format.MessageToString(layer).splitlines())]
        for layer in net.layer
    ]
    return hashlib.sha256(repr(layers).encode()).hexdigest()[:16]


@pytest.mark.slow
@pytest.mark.parametrize("name", NETS)
def test_the_builders_write_the_forks_nets(name):
    NETS[name](net := start())
    assert digest(net.to_proto()) == DIGESTS[name]


@pytest.mark.slow
def test_a_head_predicts_for_each_prior(tmp_path):
    net = start()
    assert other_head(net)[-1] is net.mbox_objectness
    blobs = caffe.Net(str(write(tmp_path, str(net.to_proto()))), caffe.TEST).blobs
    priors = 8 * 6 * 3 + 4 * 3 * 6
    sizes = [blobs[name].data.size for name in net.keys()[-4:]]
    assert sizes == [priors * 3 * 4, priors * 3, priors * 8, priors * 2]


def test_vgg_without_pooling_on_which_the_fork_fails():
    layers = lib.VGGNetBody(start(), "data", nopool=True).to_proto().layer
    strided = [layer.name for layer in layers if layer.convolution_param.stride == [2]]
    assert strided == ["conv1_3", "conv2_3", "conv3_4", "conv4_4", "conv5_4"]
    assert "Pooling" not in {layer.type for layer in layers}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": 0}, "give num_classes"),
        ({"data_layer": "x"}, "no top 'x'"),
        ({"min_sizes": []}, "min_sizes has 0 items, for 1 from_layers"),
        ({"steps": [1, 2]}, "steps has 2 items"),
        ({"max_sizes": [[1, 2]]}, "a max_size for each min_size"),
        ({"kernel_size": [1, 2, 3]}, "one value or 2"),
    ],
)
def test_a_head_with_wrong_arguments(options, message):
    good = {"num_classes": 2, "from_layers": ["data"], "min_sizes": [4]}
    with pytest.raises(ValueError, match=message):
        lib.CreateMultiBoxHead(start(), **(good | options))


def test_scripts_get_their_modules_from_it(tmp_path):
    names = {}
    exec("from caffe.model_libs import *", names)
    assert names["P"].Resize.WARP == 1 and names["caffe"] is caffe
    assert {"L", "caffe_pb2", "os", "xrange"} <= names.keys()
    for existed in (False, True):
        assert lib.check_if_exist(tmp_path / "a/b") is existed
        lib.make_if_not_exist(tmp_path / "a/b")
