"""Builders of SSD nets, with the names and arguments that the SSD fork's scripts use."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import caffe
from torchcaffe.formats.files import FilePath

from ._backbones import InceptionV3Body, ResNet101Body, ResNet152Body, VGGNetBody, ZFNetBody
from ._units import ConvBNLayer, InceptionTower, ResBody, UnpackVariable, as_list, constant
from .net_spec import NetSpec
from .net_spec import layers as L
from .net_spec import params as P
from .proto import caffe_pb2

# Scripts get their modules from `import *` too. They are Python 2, and xrange is often all of it.
xrange = range

__all__ = [
    "ConvBNLayer",
    "CreateAnnotatedDataLayer",
    "CreateMultiBoxHead",
    "InceptionTower",
    "InceptionV3Body",
    "L",
    "P",
    "ResBody",
    "ResNet101Body",
    "ResNet152Body",
    "UnpackVariable",
    "VGGNetBody",
    "ZFNetBody",
    "caffe",
    "caffe_pb2",
    "check_if_exist",
    "make_if_not_exist",
    "os",
    "xrange",
]

_PerSource = Sequence[float | Sequence[float]]


def check_if_exist(path: FilePath) -> bool:
    """Whether there is such a file or folder."""
    return Path(path).exists()


def make_if_not_exist(path: FilePath) -> None:
    """Make a folder, with those above it."""
    Path(path).mkdir(parents=True, exist_ok=True)


def CreateAnnotatedDataLayer(
    source: str,
    batch_size: int = 32,
    backend: int = P.Data.LMDB,
    output_label: bool = True,
    train: bool = True,
    label_map_file: str = "",
    anno_type: int | None = None,
    transform_param: Mapping[str, Any] | None = None,
    batch_sampler: Sequence[Mapping[str, Any]] = ({},),
) -> Any:
    """The tops of an AnnotatedData layer for one phase: the images, and the boxes if asked for."""
    annotations = {"batch_sampler": as_list(batch_sampler), "label_map_file": label_map_file}
    return L.AnnotatedData(
        name="data",
        ntop=2 if output_label else 1,
        include={"phase": "TRAIN" if train else "TEST"},
        transform_param=transform_param or {},
        data_param={"source": source, "batch_size": batch_size, "backend": backend},
        annotated_data_param=annotations | ({} if anno_type is None else {"anno_type": anno_type}),
    )


def CreateMultiBoxHead(
    net: NetSpec,
    data_layer: str = "data",
    num_classes: int = 0,
    from_layers: Sequence[str] = (),
    use_objectness: bool = False,
    normalizations: Sequence[float] = (),
    use_batchnorm: bool = True,
    lr_mult: float = 1,
    use_scale: bool = True,
    min_sizes: _PerSource = (),
    max_sizes: _PerSource = (),
    prior_variance: Sequence[float] = (0.1,),
    aspect_ratios: _PerSource = (),
    steps: Sequence[float] = (),
    img_height: int = 0,
    img_width: int = 0,
    share_location: bool = True,
    flip: bool = True,
    clip: bool = True,
    offset: float = 0.5,
    inter_layer_depth: Sequence[int] = (),
    kernel_size: int = 1,
    pad: int = 0,
    conf_postfix: str = "",
    loc_postfix: str = "",
    **bn_param: Any,
) -> list[Any]:
    """Add SSD's predictions and priors on each of `from_layers`, and return them joined.

    The result is `mbox_loc`, `mbox_conf`, `mbox_priorbox`, and with `use_objectness`
    `mbox_objectness`. `min_sizes` has an item for each source. So have, if given: `max_sizes`,
    `aspect_ratios`, `steps`, `normalizations` (a Normalize layer's first scale; -1 for none) and
    `inter_layer_depth` (the channels of a 3x3 convolution in front; 0 for none).
    As in the fork, `use_scale` has no effect: a BatchNorm here always has a Scale.
    """
    if not num_classes or num_classes < 1:
        raise ValueError("give num_classes, counting the background")
    if data_layer not in net.tops:
        raise ValueError(f"the net has no top {data_layer!r}; name its images in data_layer")

    def each(name: str, values: Sequence[Any], otherwise: Any = None) -> Sequence[Any]:
        if not values and otherwise is not None:
            return [otherwise] * len(from_layers)
        if len(values) != len(from_layers):
            raise ValueError(f"{name} has {len(values)} items, for {len(from_layers)} from_layers")
        return values

    sources = zip(
        from_layers,
        each("normalizations", normalizations, -1),
        each("inter_layer_depth", inter_layer_depth, 0),
        map(as_list, each("min_sizes", min_sizes)),
        map(as_list, each("max_sizes", max_sizes, [])),
        map(as_list, each("aspect_ratios", aspect_ratios, [])),
        each("steps", steps, 0),
        strict=True,
    )
    common: dict[str, Any] = {"clip": clip, "variance": as_list(prior_variance), "offset": offset}
    if img_height and img_width:
        square = img_height == img_width
        common |= {"img_size": img_height} if square else {"img_h": img_height, "img_w": img_width}
    bn_param["lr_mult"] = lr_mult

    def predict(source: str, what: str, channels: int) -> Any:
        name = f"{source}_mbox_{what}"
        ConvBNLayer(
            net, source, name, use_batchnorm, False, channels, kernel_size, pad, 1, **bn_param
        )
        net[f"{name}_perm"] = by_cell = L.Permute(net[name], order=[0, 2, 3, 1])
        net[f"{name}_flat"] = flat = L.Flatten(by_cell, axis=1)
        return flat

    parts: dict[str, list[Any]] = {"loc": [], "conf": [], "priorbox": []}
    for source, scale, depth, smallest, largest, ratios, step in sources:
        if largest and len(largest) != len(smallest):
            raise ValueError(f"{source!r} needs a max_size for each min_size, or none")
        if scale != -1:
            net[f"{source}_norm"] = L.Normalize(
                net[source],
                norm_param={
                    "across_spatial": False,
                    "scale_filler": constant(scale),
                    "channel_shared": False,
                },
            )
            source += "_norm"
        if depth > 0:
            inner = f"{source}_inter"
            ConvBNLayer(net, source, inner, use_batchnorm, True, depth, 3, 1, 1, **bn_param)
            source = inner
        priors = len(smallest) * (1 + len(ratios) * (2 if flip else 1)) + len(largest)
        boxes = priors * (1 if share_location else num_classes)
        parts["loc"].append(predict(source, f"loc{loc_postfix}", 4 * boxes))
        parts["conf"].append(predict(source, f"conf{conf_postfix}", priors * num_classes))
        settings = {"min_size": smallest, "max_size": largest, **common}
        settings |= {"aspect_ratio": ratios, "flip": flip} if ratios else {}
        settings |= {"step": step} if step else {}
        net[f"{source}_mbox_priorbox"] = top = L.PriorBox(net[source], net[data_layer], **settings)
        parts["priorbox"].append(top)
        if use_objectness:
            parts.setdefault("objectness", []).append(predict(source, "objectness", 2 * priors))
    for what, tops in parts.items():
        net[f"mbox_{what}"] = L.Concat(*tops, axis=2 if what == "priorbox" else 1)
    return [net[f"mbox_{what}"] for what in parts]
