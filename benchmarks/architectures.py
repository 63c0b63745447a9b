"""The five nets, written from their papers, for machines that lack the public models."""

from caffe import NetSpec
from caffe import layers as L
from caffe import params as P
from torchcaffe.formats import parse_definition

_FILLED = {"weight_filler": {"type": "xavier"}}


def _conv(x, outputs, kernel, stride=1, pad=None, group=1, norm=False, relu=True):
    pad = kernel // 2 if pad is None else pad
    sizes = {"num_output": outputs, "kernel_size": kernel, "stride": stride, "pad": pad}
    x = L.Convolution(x, group=group, bias_term=not norm, **sizes, **_FILLED)
    if norm:
        x = L.Scale(L.BatchNorm(x, in_place=True), bias_term=True, in_place=True)
    return L.ReLU(x, in_place=True) if relu else x


def _max(x, stride=2, pad=0):
    return L.Pooling(x, kernel_size=3, stride=stride, pad=pad)


def _mean(x):
    return L.Pooling(x, pool=P.Pooling.AVE, global_pooling=True)


def _fc(x, outputs=1000):
    return L.InnerProduct(x, num_output=outputs, **_FILLED)


def _lrn(x):
    return L.LRN(x, local_size=5, alpha=1e-4, beta=0.75)


def resnet_50(x):
    x = _max(_conv(x, 64, 7, 2, norm=True))
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shortcut = x if block else _conv(x, 4 * width, 1, stride, norm=True, relu=False)
            y = _conv(_conv(x, width, 1, stride, norm=True), width, 3, norm=True)
            y = _conv(y, 4 * width, 1, norm=True, relu=False)
            x = L.ReLU(L.Eltwise(shortcut, y), in_place=True)
    return _fc(_mean(x))


def googlenet(x):
    x = _lrn(_conv(_conv(_lrn(_max(_conv(x, 64, 7, 2))), 64, 1), 192, 3))
    stages = [
        [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
        [
            (192, 96, 208, 16, 48, 64),
            (160, 112, 224, 24, 64, 64),
            (128, 128, 256, 24, 64, 64),
            (112, 144, 288, 32, 64, 64),
            (256, 160, 320, 32, 128, 128),
        ],
        [(256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)],
    ]
    for stage in stages:
        x = _max(x)
        for one, to_three, three, to_five, five, pooled in stage:
            wide = _conv(_conv(x, to_three, 1), three, 3), _conv(_conv(x, to_five, 1), five, 5)
            x = L.Concat(_conv(x, one, 1), *wide, _conv(_max(x, 1, 1), pooled, 1))
    return _fc(_mean(x))


def squeezenet_1_1(x):
    x = _conv(x, 64, 3, 2, pad=0)
    for stage in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = _max(x)
        for width in stage:
            x = _conv(x, width, 1)
            x = L.Concat(_conv(x, 4 * width, 1), _conv(x, 4 * width, 3))
    return _mean(_conv(x, 1000, 1))


def mobilenet_v1(x):
    x, channels = _conv(x, 32, 3, 2, norm=True), 32
    for outputs in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if outputs > channels > 32 else 1
        x = _conv(_conv(x, channels, 3, stride, group=channels, norm=True), outputs, 1, norm=True)
        channels = outputs
    return _conv(_mean(x), 1000, 1, relu=False)


def caffenet(x):
    x = _lrn(_max(_conv(_lrn(_max(_conv(x, 96, 11, 4, pad=0))), 256, 5, group=2)))
    x = _max(_conv(_conv(_conv(x, 384, 3), 384, 3, group=2), 256, 3, group=2))
    for _ in range(2):
        x = L.ReLU(_fc(x, 4096), in_place=True)
    return _fc(x)


SIDES = {resnet_50: 224, googlenet: 224, squeezenet_1_1: 227, mobilenet_v1: 224, caffenet: 227}


def definition(architecture, batch, training=False):
    net, side = NetSpec(), SIDES[architecture]
    net.data = L.Input(shape={"dim": [batch, 3, side, side]})
    net.scores = architecture(net.data)
    if training:
        net.label = L.Input(shape={"dim": [batch]})
        net.loss = L.SoftmaxWithLoss(net.scores, net.label)
    return parse_definition(str(net.to_proto()), architecture.__name__)
