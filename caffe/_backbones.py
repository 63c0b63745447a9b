"""The classifiers that `model_libs` puts under a detector, named as their published weights are."""

from collections.abc import Iterable
from itertools import count
from typing import Any

from ._units import ConvBNLayer, InceptionTower, ResBody, rates, resnet_names, with_bias
from .net_spec import NetSpec
from .net_spec import layers as L


class _Chain:
    """Adds layers to a net, each on the one before."""

    def __init__(self, net: NetSpec, start: str) -> None:
        self._net, self._top = net, net[start]

    def add(self, name: str, kind: str, **settings: Any) -> None:
        self._net[name] = self._top = getattr(L, kind)(self._top, **settings)

    def conv(self, name: str, channels: int, kernel: int, **settings: int) -> None:
        sizes = {"num_output": channels, "kernel_size": kernel, **settings}
        self.add(name, "Convolution", **sizes, **with_bias())

    def relu(self, suffix: object) -> None:
        self.add(f"relu{suffix}", "ReLU", in_place=True)

    def pool(self, name: str, kernel: int, stride: int, **settings: int) -> None:
        self.add(name, "Pooling", pool="MAX", kernel_size=kernel, stride=stride, **settings)

    def fc6_and_fc7(self, window: dict[str, int] | None, reduced: bool, dropout: bool) -> None:
        """As convolutions, if fc6 has a `window`."""
        for number, sizes in ((6, window), (7, window and {"kernel": 1})):
            if sizes:
                self.conv(f"fc{number}", 1024 if reduced else 4096, **sizes)
            else:
                self.add(f"fc{number}", "InnerProduct", num_output=4096)
            self.relu(number)
            if dropout:
                self.add(f"drop{number}", "Dropout", dropout_ratio=0.5, in_place=True)


def _freeze(net: NetSpec, names: Iterable[str]) -> NetSpec:
    for name in net.tops.keys() & set(names):
        net[name].fn.params.update(with_bias(), param=rates((0, 0), (0, 0)))
    return net


def ZFNetBody(
    net: NetSpec,
    from_layer: str,
    need_fc: bool = True,
    fully_conv: bool = False,
    reduced: bool = False,
    dilated: bool = False,
    dropout: bool = True,
    need_fc8: bool = False,
    freeze_layers: Iterable[str] = (),
) -> NetSpec:
    """Add ZFNet, and return `net`. The options are `VGGNetBody`'s; `need_fc8` adds the classes."""
    chain = _Chain(net, from_layer)
    lrn = {"local_size": 3, "alpha": 5e-5, "beta": 0.75, "norm_region": "WITHIN_CHANNEL"}
    for number, channels, kernel in ((1, 96, 7), (2, 256, 5)):
        chain.conv(f"conv{number}", channels, kernel, pad=kernel // 2, stride=2)
        chain.relu(number)
        chain.add(f"norm{number}", "LRN", engine="CAFFE", **lrn)
        chain.pool(f"pool{number}", 3, 2, pad=1)
    for number, channels in ((3, 384), (4, 384), (5, 256)):
        chain.conv(f"conv{number}", channels, 3, pad=1)
        chain.relu(number)
    if need_fc:
        chain.pool("pool5", 3, 1 if dilated else 2, pad=1)
        window = {"kernel": 3 if reduced else 6, "pad": 5 if dilated else 2}
        if reduced or dilated:
            window["dilation"] = 5 if reduced and dilated else 2
        chain.fc6_and_fc7(window if fully_conv else None, reduced, dropout)
    if need_fc8:
        if fully_conv:
            chain.conv("fc8", 1000, 1)
        else:
            chain.add("fc8", "InnerProduct", num_output=1000)
        chain.add("prob", "Softmax")
    return _freeze(net, freeze_layers)


def VGGNetBody(
    net: NetSpec,
    from_layer: str,
    need_fc: bool = True,
    fully_conv: bool = False,
    reduced: bool = False,
    dilated: bool = False,
    nopool: bool = False,
    dropout: bool = True,
    freeze_layers: Iterable[str] = (),
    dilate_pool4: bool = False,
) -> NetSpec:
    """Add VGG-16 up to relu5_3, or with `need_fc` up to fc7, and return `net`.

    `fully_conv` makes fc6 and fc7 convolutions, and `reduced` thins those to 1024 channels.
    `dilated` and `dilate_pool4` keep the size at pool5 and at pool4, and dilate what follows.
    `nopool` shrinks by convolutions. The layers named in `freeze_layers` do not learn.
    """
    chain = _Chain(net, from_layer)
    dilate_pool4 = dilate_pool4 and not nopool
    dilation = 2 if dilate_pool4 else 1
    for stage, channels, depth in zip(count(1), (64, 128, 256, 512, 512), (2, 2, 3, 3, 3)):
        spacing = {"pad": dilation, "dilation": dilation} if stage == 5 else {"pad": 1}
        for step in range(1, depth + 1):
            chain.conv(f"conv{stage}_{step}", channels, 3, **spacing)
            chain.relu(f"{stage}_{step}")
        if stage == 5 and not need_fc:
            return _freeze(net, freeze_layers)
        keeps_size = {4: dilate_pool4, 5: dilated}.get(stage)
        if nopool:
            chain.conv(
                f"conv{stage}_{depth + 1}", channels, 3, pad=1, stride=1 if keeps_size else 2
            )
        elif keeps_size:
            chain.pool(f"pool{stage}", 3, 1, pad=1)
        else:
            chain.pool(f"pool{stage}", 2, 2)
    kernel = 3 if reduced else 7
    dilation *= (3 if reduced else 1) * (2 if dilated else 1)
    window = {"kernel": kernel, "pad": kernel // 2 * dilation, "dilation": dilation}
    chain.fc6_and_fc7(window if fully_conv else None, reduced, dropout)
    return _freeze(net, freeze_layers)


def ResNet101Body(
    net: NetSpec,
    from_layer: str,
    use_pool5: bool = True,
    use_dilation_conv5: bool = False,
    **bn_param: Any,
) -> NetSpec:
    """Add ResNet-101, and return `net`. `use_dilation_conv5` keeps the size in the last stage."""
    return _resnet(net, from_layer, (4, 23), use_pool5, use_dilation_conv5, bn_param)


def ResNet152Body(
    net: NetSpec,
    from_layer: str,
    use_pool5: bool = True,
    use_dilation_conv5: bool = False,
    **bn_param: Any,
) -> NetSpec:
    """Add ResNet-152, and return `net`. `use_dilation_conv5` keeps the size in the last stage."""
    return _resnet(net, from_layer, (8, 36), use_pool5, use_dilation_conv5, bn_param)


def _resnet(
    net: NetSpec, top: str, depths: tuple[int, int], pooled: bool, dilated: bool, bn: dict[str, Any]
) -> NetSpec:
    ConvBNLayer(net, top, "conv1", True, True, 64, 7, 3, 2, **resnet_names(""), **bn)
    _Chain(net, "conv1").pool(top := "pool1", 3, 2)
    middle = (["a", *(f"b{i}" for i in range(1, depth))] for depth in depths)
    for stage, blocks in enumerate((list("abc"), *middle, list("abc")), 2):
        width, dilation = 16 << stage, 2 if dilated and stage == 5 else 1
        for block in blocks:
            name, first = f"{stage}{block}", block == "a"
            stride = 2 if first and stage > 2 and dilation == 1 else 1
            ResBody(net, top, name, width, width, 4 * width, stride, first, dilation, **bn)
            top = f"res{name}"
    if pooled:
        net["pool5"] = L.Pooling(net[top], pool="AVE", global_pooling=True)
    return net


_Step = dict[str, Any]
_ROW, _COLUMN = (1, 7), (7, 1)
_HALVE: _Step = {"pool": "MAX", "kernel_size": 3, "pad": 0, "stride": 2}


def InceptionV3Body(
    net: NetSpec, from_layer: str, output_pred: bool = False, **bn_param: Any
) -> NetSpec:
    """Add Inception v3, and return `net`. `output_pred` adds its 1008 classes."""
    stem = [_conv(32, 3, 2), _conv(32, 3, pad=0), _conv(64, 3), _HALVE]
    top = from_layer
    for step in _named([*stem, _conv(80), _conv(192, 3, pad=0), _HALVE]):
        name = step.pop("name")
        if "pool" in step:
            net[name] = L.Pooling(net[top], **step)
        else:
            ConvBNLayer(net, top, name, True, True, use_scale=False, **step, **bn_param)
        top = name
    for number, towers in enumerate(_mixed_blocks()):
        block, ends = f"mixed_{number}".removesuffix("_0"), []
        for suffix, steps in towers:
            tower, steps = block + suffix, _named(steps)
            end = InceptionTower(net, top, tower, steps, **bn_param)
            if number > 8 and suffix in ("/tower", "/tower_1"):  # these end in a row and a column
                last, pair = f"{tower}/{steps[-1]['name']}", f"{tower}/mixed"
                sides = _named([_conv(384, (1, 3)), _conv(384, (3, 1))])
                halves = [InceptionTower(net, last, pair, [side], **bn_param) for side in sides]
                net[pair] = end = L.Concat(*halves, axis=1)
            ends.append(end)
        net[top := f"{block}/join"] = L.Concat(*ends, axis=1)
    if output_pred:
        chain = _Chain(net, top)
        chain.add("pool_3", "Pooling", pool="AVE", kernel_size=8, pad=0, stride=1)
        chain.add("softmax", "InnerProduct", num_output=1008)
        chain.add("softmax_prob", "Softmax")
    return net


def _mixed_blocks() -> Iterable[list[tuple[str, list[_Step]]]]:
    """Each block's towers, as what they add to its name and their steps."""

    def four(*towers: list[_Step], pool: str = "AVE", pooled: int = 192) -> list[Any]:
        last = [{"pool": pool, "kernel_size": 3, "pad": 1, "stride": 1}, _conv(pooled)]
        return list(zip(("", "/tower", "/tower_1", "/tower_2"), (*towers, last), strict=True))

    narrow = [_conv(64), _conv(96, 3)]
    for pooled in (32, 64, 64):
        yield four([_conv(64)], [_conv(48), _conv(64, 5)], [*narrow, _conv(96, 3)], pooled=pooled)
    yield [("", [_conv(384, 3, 2)]), ("/tower", [*narrow, _conv(96, 3, 2)]), ("", [_HALVE])]
    for width in (128, 160, 160, 192):
        short = [_conv(width), _conv(width, _ROW), _conv(192, _COLUMN)]
        long = [
            _conv(width),
            *(_conv(width, k) for k in (_COLUMN, _ROW, _COLUMN)),
            _conv(192, _ROW),
        ]
        yield four([_conv(192)], short, long)
    long = [_conv(192), _conv(192, _ROW), _conv(192, _COLUMN), _conv(192, 3, 2)]
    yield [("/tower", [_conv(192), _conv(320, 3, 2)]), ("/tower_1", long), ("", [_HALVE])]
    for pool in ("AVE", "MAX"):
        yield four([_conv(320)], [_conv(384)], [_conv(448), _conv(384, 3)], pool=pool)


def _conv(
    channels: int, kernel: int | tuple[int, int] = 1, stride: int = 1, pad: int | None = None
) -> _Step:
    """Unless it has a stride or a pad, it keeps the size."""
    sizes = (kernel, kernel) if isinstance(kernel, int) else kernel
    pads = [size // 2 if stride == 1 else 0 for size in sizes] if pad is None else pad
    return {"num_output": channels, "kernel_size": sizes, "pad": pads, "stride": stride}


def _named(steps: Iterable[_Step]) -> list[_Step]:
    """Named by kind, and counted: conv, conv_1, pool, conv_2."""
    numbers = {"conv": count(), "pool": count()}
    kinds = (("pool" if "pool" in step else "conv", step) for step in steps)
    return [
        {"name": f"{kind}_{next(numbers[kind])}".removesuffix("_0"), **step} for kind, step in kinds
    ]
