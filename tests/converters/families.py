"""Other people's CNNs through `to_caffe`, against real Caffe. See scripts/sweep-families."""

import re
import sys
import tempfile
import warnings
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision import models, ops

from torchcaffe import CaffeWarning, ConversionError, formats
from torchcaffe.converters import to_caffe

from ..support.recording import relative_error
from ..support.reference import CAFFE, record

TOLERANCE = 1e-4
SIDE = 96
# Another picture must move each output by this share of its peak, or agreement would show little.
LEAST_SIGNAL = 100 * TOLERANCE
# What Caffe lacks. Any other refusal is a failure.
LACKING = ("Caffe has no erf", "Caffe has no matrix product of two blobs")


class UNet(nn.Module):
    """Neither library has one, so this is a decoder of the usual kind on timm's encoder."""

    def __init__(self):
        super().__init__()
        self.encoder = timm.create_model("resnet18", features_only=True)
        widths = self.encoder.feature_info.channels()[::-1]
        self.blocks = nn.ModuleList(
            nn.Sequential(
                ops.Conv2dNormActivation(deep + skip, skip), ops.Conv2dNormActivation(skip, skip)
            )
            for deep, skip in pairwise(widths)
        )
        self.head = nn.Sequential(
            nn.Conv2d(widths[-1], 5, 1), nn.UpsamplingBilinear2d((SIDE, SIDE))
        )

    def forward(self, x):
        x, *skips = self.encoder(x)[::-1]
        for block, skip in zip(self.blocks, skips, strict=True):
            x = block(torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), skip], 1))
        return self.head(x)


def vision(name, **options):
    return f"torchvision `{name}`", partial(models.get_model, name, weights=None, **options)


def from_timm(name, **options):
    return f"timm `{name}`", partial(timm.create_model, name, **options)


def pyramid():
    return models.detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d
    )


FAMILIES = {
    "AlexNet": vision("alexnet"),
    "VGG": vision("vgg11_bn"),
    "GoogLeNet": vision("googlenet", aux_logits=False, init_weights=False, transform_input=True),
    "Inception v3": vision("inception_v3", aux_logits=False, init_weights=False),
    "SqueezeNet": vision("squeezenet1_1"),
    "ResNet": vision("resnet18"),
    "ResNeXt": vision("resnext50_32x4d"),
    "DenseNet": vision("densenet121"),
    "MobileNetV2": vision("mobilenet_v2"),
    "MobileNetV3": vision("mobilenet_v3_small"),
    "MNASNet": vision("mnasnet0_5"),
    "ShuffleNetV2": vision("shufflenet_v2_x0_5"),
    "EfficientNet": vision("efficientnet_b0"),
    "RegNet": vision("regnet_y_400mf"),
    "ConvNeXt": vision("convnext_tiny"),
    "ConvNeXt, with GELU's tanh form": from_timm("convnext_atto", act_layer="gelu_tanh"),
    "ConvNeXt V2, with GELU's tanh form": from_timm("convnextv2_atto", act_layer="gelu_tanh"),
    "FCN": vision("fcn_resnet50", weights_backbone=None),
    "DeepLabV3": vision("deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "LR-ASPP": vision("lraspp_mobilenet_v3_large", weights_backbone=None),
    "FPN": ("torchvision `resnet_fpn_backbone`", pyramid),
    "UNet": ("our decoder on timm `resnet18`", UNet),
    "EfficientNetV2": from_timm("tf_efficientnetv2_b0"),
    "MobileNetV4": from_timm("mobilenetv4_conv_small"),
    "MixNet": from_timm("mixnet_s"),
    "GhostNet": from_timm("ghostnet_050"),
    "ReXNet": from_timm("rexnet_100"),
    "RepVGG": from_timm("repvgg_a0"),
    "Xception": from_timm("legacy_xception"),
    "Res2Net": from_timm("res2net50_48w_2s"),
    "ResNeSt": from_timm("resnest14d"),
    "SKNet": from_timm("skresnet18"),
    "ECA-Net": from_timm("ecaresnet26t"),
    "ResNet with BlurPool": from_timm("resnetblur18"),
    "ResNet with GroupNorm": from_timm("resnet50_gn"),
    "NFNet": from_timm("nf_regnet_b0"),
    "DLA": from_timm("dla46_c"),
    "DPN": from_timm("dpn48b"),
    "HRNet": from_timm("hrnet_w18_small"),
    "CSPDarknet": from_timm("cs3darknet_focus_s"),
    "VoVNet": from_timm("ese_vovnet19b_dw"),
    "TResNet": from_timm("tresnet_m"),
}


def pictures(count):
    """Each has colours and shapes of its own, so that pooled features differ too."""
    scales = (F.interpolate(torch.randn(count, 3, side, side), SIDE) for side in (1, 4, SIDE))
    return sum(scales) / 3**0.5


def as_if_trained(model):
    """No branch is switched off, as fresh models have some, and the statistics are real."""
    for module in model.modules():
        for name, tensor in module.named_parameters(recurse=False):
            if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Linear) and name == "weight":
                nn.init.kaiming_normal_(tensor)
            elif name == "bias":
                nn.init.uniform_(tensor, -0.1, 0.5)
            else:  # the gains of norms and of branches
                nn.init.uniform_(tensor, 0.3, 0.8)
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = None
    model(pictures(16))
    return model.eval()


def error_in_caffe(model, x, folder):
    np.savez(folder / "in.npz", data=x.numpy())
    job = {"prototxt": folder / "net", "weights": folder / "w", "inputs": folder / "in.npz"}
    blobs = np.load(record(folder, params=False, **job))
    pairs = enumerate(tree_leaves(model(x)))
    return max(relative_error(blobs[f"data/result{index}"], want.numpy()) for index, want in pairs)


def measure(build, folder):
    """The table's cells, and whether they are as they should be."""
    torch.manual_seed(0)
    model = as_if_trained(build())
    x = pictures(1)
    first, other = (tree_leaves(model(picture)) for picture in (x, pictures(1)))
    signal = min(relative_error(b, a.numpy()) for a, b in zip(first, other, strict=True))
    names = [f"result{index}" for index in range(len(first))]
    try:
        to_caffe(model, x, folder / "net", folder / "w", output_names=names)
    except (ConversionError, CaffeWarning) as refusal:
        faults = {line.split(": ", 1)[-1] for line in str(refusal).splitlines()[1:-1]}
        is_lacking = faults and all(any(text in fault for text in LACKING) for fault in faults)
        reasons = sorted(fault.partition(";")[0] for fault in faults) or [str(refusal)]
        return ["Refused: " + "; ".join(reasons), "", "", ""], is_lacking
    errors = [error_in_caffe(model, pictures(count), folder) for count in (1, 3)]
    layers = len(formats.read_definition(folder / "net").message.layer)
    cells = [str(layers), *(f"{error:.1e}" for error in errors), f"{signal:.2f}"]
    return cells, max(errors) <= TOLERANCE and signal >= LEAST_SIGNAL


def main(pattern):
    if not (CAFFE / "bin/python").exists():
        sys.exit("this needs real Caffe; see docs/contributing.md")
    warnings.simplefilter("error", CaffeWarning)
    print("| Family | Model | Layers | Batch 1 | Batch 3 | Signal |\n|---|---|---|---|---|---|")
    results = []
    for family, (source, build) in FAMILIES.items():
        if re.search(pattern, family):
            with tempfile.TemporaryDirectory() as folder, torch.no_grad():
                cells, is_right = measure(build, Path(folder))
            print("|", " | ".join([family, source, *cells]), "|" if is_right else "| FAILED")
            sys.stdout.flush()
            results.append(bool(is_right))
    print(f"{sum(results)} passed, {results.count(False)} failed")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
