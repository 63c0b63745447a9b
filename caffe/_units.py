"""The few layers that `model_libs` repeats: a convolution, a residual block and a tower."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .net_spec import NetSpec, Top
from .net_spec import layers as L

Sizes = int | Sequence[int]


def UnpackVariable(var: Any, num: int) -> list[Any]:
    """`num` values, from a list of that many or from one for all."""
    values = as_list(var)
    if len(values) not in (1, num):
        raise ValueError(f"give one value or {num}, not {var!r}")
    return values if len(values) == num else values * num


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def rates(*pairs: tuple[float, float]) -> list[dict[str, float]]:
    """A layer's `param`, from each blob's lr_mult and decay_mult."""
    return [{"lr_mult": rate, "decay_mult": decay} for rate, decay in pairs]


def constant(value: float) -> dict[str, Any]:
    return {"type": "constant", "value": value}


def with_bias(lr_mult: float = 1) -> dict[str, Any]:
    """How a layer with a bias starts and learns."""
    return {
        "param": rates((lr_mult, 1), (2 * lr_mult, 0)),
        "weight_filler": {"type": "xavier"},
        "bias_filler": constant(0),
    }


def ConvBNLayer(
    net: NetSpec,
    from_layer: str,
    out_layer: str,
    use_bn: bool,
    use_relu: bool,
    num_output: int,
    kernel_size: Sizes,
    pad: Sizes,
    stride: Sizes,
    dilation: int = 1,
    use_scale: bool = True,
    lr_mult: float = 1,
    conv_prefix: str = "",
    conv_postfix: str = "",
    bn_prefix: str = "",
    bn_postfix: str = "_bn",
    scale_prefix: str = "",
    scale_postfix: str = "_scale",
    bias_prefix: str = "",
    bias_postfix: str = "_bias",
    **bn_params: Any,
) -> None:
    """Add a Convolution, then in place a BatchNorm with a Scale or a Bias, and a ReLU.

    Each is named `out_layer`, between its prefix and postfix. Sizes are one number, or a height
    and a width; a square kernel takes the first pad and stride for both axes. `bn_params` may give
    `eps`, `moving_average_fraction` and `use_global_stats`, which also freezes the Scale or Bias.
    """
    kernel, pads, strides = (UnpackVariable(sizes, 2) for sizes in (kernel_size, pad, stride))
    settings: dict[str, Any] = {"kernel_size": kernel[0], "pad": pads[0], "stride": strides[0]}
    if kernel[0] != kernel[1]:
        stems = {"kernel": kernel, "pad": pads, "stride": strides}
        settings = {f"{stem}_{'hw'[i]}": pair[i] for stem, pair in stems.items() for i in (0, 1)}
    if dilation > 1:
        settings["dilation"] = dilation
    if use_bn:
        filler = {"type": "gaussian", "std": 0.01}
        settings.update(param=rates((lr_mult, 1)), weight_filler=filler, bias_term=False)
    else:
        settings.update(with_bias(lr_mult))
    name = f"{conv_prefix}{out_layer}{conv_postfix}"
    net[name] = top = L.Convolution(net[from_layer], num_output=num_output, **settings)
    if use_bn:
        net[f"{bn_prefix}{out_layer}{bn_postfix}"] = normalized = _batch_norm(top, bn_params)
        rate = (0 if bn_params.get("use_global_stats") else lr_mult, 0)
        if use_scale:
            net[f"{scale_prefix}{out_layer}{scale_postfix}"] = L.Scale(
                normalized,
                in_place=True,
                param=rates(rate, rate),
                filler=constant(1),
                bias_term=True,
                bias_filler=constant(0),
            )
        else:
            net[f"{bias_prefix}{out_layer}{bias_postfix}"] = L.Bias(
                normalized, in_place=True, param=rates(rate), filler=constant(0)
            )
    if use_relu:
        net[f"{name}_relu"] = L.ReLU(top, in_place=True)


def _batch_norm(bottom: Top, wanted: Mapping[str, Any]) -> Any:
    settings = {"eps": wanted.get("eps", 0.001)}
    if wanted.get("use_global_stats"):
        settings["use_global_stats"] = True
    else:  # left out, it follows the phase
        settings["moving_average_fraction"] = wanted.get("moving_average_fraction", 0.999)
    return L.BatchNorm(bottom, in_place=True, param=rates(*[(0, 0)] * 3), **settings)


def resnet_names(conv: str, block: str = "") -> dict[str, Any]:
    """The prefixes and postfixes under which ResNet's weights were published."""
    prefixes = {"conv_prefix": conv, "bn_prefix": f"bn{block}_", "scale_prefix": f"scale{block}_"}
    return {**prefixes, "bn_postfix": "", "scale_postfix": ""}


def ResBody(
    net: NetSpec,
    from_layer: str,
    block_name: str,
    out2a: int,
    out2b: int,
    out2c: int,
    stride: int,
    use_branch1: bool,
    dilation: int = 1,
    **bn_param: Any,
) -> None:
    """Add the bottleneck block `res<block_name>`. With `use_branch1` its shortcut is projected."""
    name = f"res{block_name}"
    shared = {**resnet_names(f"{name}_", block_name), **bn_param}

    def add(bottom: str, branch: str, relu: bool, *sizes: int) -> str:
        ConvBNLayer(net, bottom, branch, True, relu, *sizes, **shared)  # type: ignore[arg-type]
        return f"{name}_{branch}"

    # Sizes are the channels, kernel, pad, stride and dilation.
    shortcut = add(from_layer, "branch1", False, out2c, 1, 0, stride) if use_branch1 else from_layer
    top = add(from_layer, "branch2a", True, out2a, 1, 0, stride)
    top = add(top, "branch2b", True, out2b, 3, dilation, 1, dilation)
    top = add(top, "branch2c", False, out2c, 1, 0, 1)
    net[name] = L.Eltwise(net[shortcut], net[top])
    net[f"{name}_relu"] = L.ReLU(net[name], in_place=True)


def InceptionTower(
    net: NetSpec,
    from_layer: str,
    tower_name: str,
    layer_params: Iterable[Mapping[str, Any]],
    **bn_param: Any,
) -> Any:
    """Add a chain of layers, named `<tower_name>/<name>`, and return its last top.

    Each of `layer_params` has a `name`, and the arguments of a Pooling where the whole name holds
    "pool", else those of a `ConvBNLayer`.
    """
    for step in map(dict, layer_params):
        name = f"{tower_name}/{step.pop('name')}"
        if "pool" in name:
            net[name] = L.Pooling(net[from_layer], **step)
        else:
            ConvBNLayer(net, from_layer, name, True, True, use_scale=False, **(step | bn_param))
        from_layer = name
    return net[from_layer]
