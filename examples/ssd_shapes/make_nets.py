"""Writes train.prototxt, test.prototxt and deploy.prototxt for the classes in labelmap.prototxt."""

from pathlib import Path

from google.protobuf import text_format

import caffe
from caffe import layers as L
from caffe.model_libs import ConvBNLayer, CreateAnnotatedDataLayer, CreateMultiBoxHead
from caffe.proto import caffe_pb2

SIDE, MEAN = 64, 128
LABEL_MAP = "labelmap.prototxt"
CLASSES = len(text_format.Parse(Path(LABEL_MAP).read_text("utf-8"), caffe_pb2.LabelMap()).item)

PLAIN = {
    "force_color": True,
    "mean_value": [MEAN] * 3,
    "resize_param": {"resize_mode": "WARP", "height": SIDE, "width": SIDE},
}
AUGMENTED = {
    **PLAIN,
    "mirror": True,
    "distort_param": {"brightness_prob": 0.5, "brightness_delta": 32, "random_order_prob": 0.5},
    "expand_param": {"prob": 0.3, "max_expand_ratio": 1.4},
    "emit_constraint": {"emit_type": "CENTER"},
}
SAMPLERS = [
    {"max_sample": 1, "max_trials": 1},  # the whole image
    {
        "sampler": {"min_scale": 0.7, "min_aspect_ratio": 0.8, "max_aspect_ratio": 1.25},
        "sample_constraint": {"min_object_coverage": 0.9},
        "max_sample": 1,
        "max_trials": 20,
    },
]


def add_heads(net):
    """Five convolutions, with predictions on 8 x 8 and 4 x 4 cells: locations, logits, priors."""
    bottom = "data"
    for number, (channels, stride) in enumerate([(16, 2), (32, 2), (48, 2), (48, 1), (64, 2)], 1):
        ConvBNLayer(net, bottom, f"conv{number}", True, True, channels, 3, 1, stride)
        bottom = f"conv{number}"
    return CreateMultiBoxHead(
        net,
        num_classes=CLASSES,
        from_layers=["conv4", "conv5"],
        min_sizes=[14, 26],  # in pixels of the net's input; they should span the objects' sizes
        max_sizes=[26, 42],
        prior_variance=[0.1, 0.1, 0.2, 0.2],
        clip=False,
        use_batchnorm=False,
        kernel_size=3,
        pad=1,
    )


def add_detections(net):
    locations, logits, priors = add_heads(net)
    net.logits = L.Reshape(logits, shape={"dim": [0, -1, CLASSES]})
    net.softmax = L.Softmax(net.logits, axis=2)
    net.scores = L.Flatten(net.softmax)
    net.detection_out = L.DetectionOutput(
        locations,
        net.scores,
        priors,
        num_classes=CLASSES,
        share_location=True,  # these two are the defaults, but OpenCV wants them written
        background_label_id=0,
        code_type="CENTER_SIZE",
        confidence_threshold=0.01,
        nms_param={"nms_threshold": 0.45, "top_k": 100},
        keep_top_k=50,
    )


def train(net):
    net.data, net.label = CreateAnnotatedDataLayer(
        "train_lmdb", 16, transform_param=AUGMENTED, batch_sampler=SAMPLERS
    )
    net.mbox_loss = L.MultiBoxLoss(
        *add_heads(net),
        net.label,
        multibox_loss_param={"num_classes": CLASSES, "code_type": "CENTER_SIZE"},
        propagate_down=[True, True, False, False],
    )


def test(net):
    net.data, net.label = CreateAnnotatedDataLayer(
        "test_lmdb", 20, train=False, transform_param=PLAIN, batch_sampler=[]
    )
    add_detections(net)
    net.detection_eval = L.DetectionEvaluate(net.detection_out, net.label, num_classes=CLASSES)


def deploy(net):
    net.data = L.Input(shape={"dim": [1, 3, SIDE, SIDE]})
    add_detections(net)


for build in (train, test, deploy):
    spec = caffe.NetSpec()
    build(spec)
    Path(f"{build.__name__}.prototxt").write_text(str(spec.to_proto()))
