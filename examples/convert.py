"""Converts the example model to PyTorch and ONNX, and a PyTorch model to Caffe.

Usage: python examples/convert.py OUTPUT_FOLDER
"""

import sys
from pathlib import Path

import torch
from torch import nn

import torchcaffe
from torchcaffe import converters

source = Path(__file__).parent / "fashion_mnist"
prototxt, caffemodel = source / "net.prototxt", source / "net.caffemodel"
out = Path(sys.argv[1])
out.mkdir(exist_ok=True)

# Caffe to a plain state_dict, and to ONNX. Each conversion returns its own check.
print(converters.convert(prototxt, caffemodel, out / "fashion.pt"))
print(converters.to_onnx(torchcaffe.load(prototxt, caffemodel), out / "fashion.onnx"))

# PyTorch to Caffe: the Caffe model's features, under a new head.
features = torchcaffe.load(prototxt, caffemodel, outputs="pool3")
model = nn.Sequential(
    features, nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2)
)
example = torch.rand(1, 1, 28, 28)
print(converters.to_caffe(model, (example,), out / "new.prototxt", out / "new.caffemodel"))
