"""Public models to ONNX: the nodes for each layer, and the time of `convert` with its check.

python -m benchmarks.exports [REGEX]
"""

import re
import sys
import tempfile
import time
import warnings
from pathlib import Path

import onnx

from tests.support.reference import listed_shapes, model_files, model_rows
from tests.support.ssd_nets import write_random_weights
from torchcaffe import CaffeWarning, converters, formats

DEFINITIONS = (
    "resnet/ResNet-50-deploy",
    "googlenet/deploy",
    "squeezenet-1.1/deploy",
    "mobilenet/mobilenet_v2_deploy",
    "caffenet/deploy",
    "fcn8s/deploy",
    "ssd300/deploy",
)


def measure(row, folder):
    prototxt, weights = model_files(row)
    weights = weights or write_random_weights(prototxt, folder / "weights")
    shapes = listed_shapes(row) if row["kind"] == "trained" else None
    start = time.perf_counter()
    converters.convert(prototxt, weights, folder / "net.onnx", input_shapes=shapes)
    seconds = time.perf_counter() - start
    layers = len(formats.read_definition(prototxt).message.layer)
    return layers, len(onnx.load(folder / "net.onnx").graph.node), seconds


def main(pattern=""):
    warnings.simplefilter("ignore", CaffeWarning)
    print("| Model | Layers | Nodes | For each layer | Seconds |\n|---|---|---|---|---|")
    for row in model_rows():
        if (row["kind"] == "trained" or row["name"] in DEFINITIONS) and re.search(
            pattern, row["name"]
        ):
            with tempfile.TemporaryDirectory() as folder:
                layers, nodes, seconds = measure(row, Path(folder))
            cells = f"{layers} | {nodes} | {nodes / layers:.2f} | {seconds:.1f}"
            print(f"| {row['name']} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
