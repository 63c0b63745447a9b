"""The share of a forward that the forks' own layers take, and Correlation against OpenCV 4.

python -m benchmarks.forks [REGEX]
"""

import re
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import torchcaffe
from benchmarks import jobs
from benchmarks.race import race
from tests.support.nets import inputs, layer, write
from tests.support.reference import MODELS
from tests.support.ssd_nets import write_random_weights
from torchcaffe.formats import read_definition

# A net that names Python layers of its own project is left out.
NETS = {
    "AM-Softmax": "AMSoftmax/prototxt-face_deploy_mirror_normalize",
    "CASIA, with Insanity": "FaceVerification/caffe_proto-CASIA_deploy",
    "Person search": "person_search/resnet50-eval_probe",
    "CRNN": "crnn.caffe/crnn-deploy",
    "caffe_ocr, Inception": "caffe_ocr/inception-bn-deploy",
    "caffe_ocr, DenseNet": "caffe_ocr/densenet-densenet-res-blstm_deploy",
    "LiteFlowNet": "LiteFlowNet/testing-deploy_runtime_1024_448",
    "PWC-Net": "PWC-Net/benchmark_time-pwc_net_1280_384_batch1.tpl",
    "P3D": "pseudo-3d-residual-networks/prototxt-deploy_p3d_resnet_kinetics",
    "ECO": "ECO-efficient-video-understanding/hmdb51-deploy",
    "DeconvNet": "DeconvNet/DeconvNet-DeconvNet_inference_deploy",
    "CRF-as-RNN": "crfasrnn/matlab-scripts-TVG_CRFRNN_new_deploy",
    "PSANet": "PSANet/ade20k-psanet50_ade20k_465",
    "RCF": "RCF/rcf-test_vgg16",
    "MNC": "MNC/cfm-test",
    "Cascade R-CNN, FPN": "cascade-rcnn/res101-15s-800-fpn-cascade-deploy",
    "Cascade R-CNN, VGG": "cascade-rcnn/vgg-12s-600-rpn-cascade-deploy",
    "Cascade R-CNN, R-FCN": "cascade-rcnn/res101-9s-600-rfcn-cascade-deploy",
    "MS-CNN": "mscnn/mscnn-7s-384-mscnn_deploy",
    "YOLOv2": "caffe-yolov2/eval_detection-deploy_output",
    "Bottom-up attention": "bottom-up-attention/faster_rcnn_end2end_attr_softmax_primed-test",
    "Residual attention": "residual-attention-network/imagenet_model-Attention-92-deploy",
    "Synopsys' Inception v2": "synopsys-caffe-models/caffe_model-inception_v2_convert",
    "Intel's person detector": "training_toolbox_caffe/person_detection-deploy",
}
# FlowNetC's, and PWC-Net's largest: the bottoms' shape, the reach and its step.
CORRELATIONS = [((1, 256, 48, 64), 20, 2), ((1, 32, 96, 320), 4, 1)]


def example(model):
    """Smooth pictures, as noise would give a CRF's lattice a point for each pixel."""
    given = {}
    for name, shape in model.input_shapes.items():
        given[name] = torch.zeros(shape)
        if name == "im_info":
            given[name][..., :3] = torch.tensor([224, 224, 1])
        elif len(shape) >= 4:
            coarse = torch.rand(*shape[:2], *[8] * (len(shape) - 2)) * 2 - 1
            method = "bilinear" if len(shape) == 4 else "trilinear"
            given[name] = torch.nn.functional.interpolate(coarse, shape[2:], mode=method)
    return given


def shares(prototxt, folder):
    """The seconds of `optimize`'s forward, and those of each fork's type but for products."""
    weights = write_random_weights(prototxt, folder / "weights")
    fast = torchcaffe.optimize(torchcaffe.load(prototxt, weights))
    given, turns = example(fast), []
    for _ in range(3):  # the first lays the weights out
        fast.laps = [time.perf_counter()]
        fast(**given)
        turns.append(np.diff(fast.laps))
    seconds, own = np.min(turns[1:], 0), Counter()
    for step, taken in zip(fast.steps, seconds, strict=True):
        if step.layer.comes_from == "fork":
            own[step.site.type] += taken
    return seconds.sum(), own


def correlation(folder, shape, reach, step):
    block = f"pad: {reach} kernel_size: 1 max_displacement: {reach} stride_1: 1 stride_2: {step}"
    text = inputs(x=shape) + layer("ReLU", "x", "other")
    text += layer("Correlation", "x other", "y", f"correlation_param {{ {block} }}")
    job = jobs.inference("Correlation", folder, write(folder, text, name="given"), shape)
    return race({"OpenCV 4": ("opencv", {}), "dnn": ("opencv", {"dnn": "torchcaffe.dnn"})}, job, 3)


def main(pattern=""):
    warnings.simplefilter("ignore", torchcaffe.CaffeWarning)
    torchcaffe.tune_allocator()
    print("| Net | Forward, ms | The fork's layers | Most of that |\n|---|---|---|---|")
    for name, file in NETS.items():
        if re.search(pattern, name):
            with tempfile.TemporaryDirectory() as folder:
                prototxt = read_definition(MODELS / f"census/{file}.prototxt")
                whole, own = shares(prototxt, Path(folder))
            most = ", ".join(
                f"`{k}` {t / whole:.0%}" for k, t in own.most_common(2) if t > whole / 20
            )
            print(
                f"| {name} | {1000 * whole:.0f} | {own.total() / whole:.0%} | {most} |", flush=True
            )
    print("\n| Correlation, ms | OpenCV 4 | dnn |\n|---|---|---|")
    for shape, reach, step in CORRELATIONS if re.search(pattern, "Correlation") else ():
        with tempfile.TemporaryDirectory() as folder:
            theirs, ours = correlation(Path(folder), shape, reach, step).values()
        print(f"| {shape}, up to {reach} in steps of {step} | {theirs:.0f} | {ours:.0f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
