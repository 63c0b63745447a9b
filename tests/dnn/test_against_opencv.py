"""The same calls on torchcaffe.dnn and on real OpenCV 4."""

import numpy as np
import pytest

from torchcaffe import dnn, formats

from ..support import opencv_scripts as scripts
from ..support.nets import conv, fc, inputs, layer, write
from ..support.opencv_judge import ask_opencv4
from ..support.reference import needs_opencv4
from ..support.ssd_nets import small_ssd, write_random_weights

pytestmark = [needs_opencv4, pytest.mark.slow]

IN_PLACE = [
    inputs(x=(2, 3, 6, 6)),
    conv("x", "a", "num_output: 4 kernel_size: 3", "conv"),
    layer("BatchNorm", "a", "a", name="norm"),
    layer("Scale", "a", "a", "scale_param { bias_term: true }", "norm"),
    layer("Power", "a", "side", "power_param { scale: 2 }"),
    layer("ReLU", "a", "a", name="x"),  # which Caffe refuses, now that `a` has been read
    layer("Slice", "a", "p q", "slice_param { slice_point: 2 }", "halves"),
    conv("p q", "left right", "num_output: 2 kernel_size: 1", "twins"),
    layer("Eltwise", "left right", "sum"),
    layer("Dropout", "sum", "sum", name="norm"),
    fc("sum", "fc", 3),
    layer("Reshape", "fc", "vector", "reshape_param { shape { dim: -1 } }"),
    layer("Softmax", "fc", "prob"),
]
COLORIZER = [
    inputs(x=(1, 1, 5, 5)),
    conv("x", "bins", "num_output: 7 kernel_size: 3"),
    layer("Scale", "bins", "rh"),
    layer("Softmax", "rh", "shares"),
    conv("shares", "ab", "num_output: 2 kernel_size: 1"),
    layer("Silence", "ab", ""),
]
EDGES = [
    inputs(x=(1, 3, 8, 8)),
    conv("x", "wide", "num_output: 1 kernel_size: 3 pad: 5"),
    conv("wide", "wider", "num_output: 1 kernel_size: 3 pad: 3"),
    layer("Crop", "wide x", "a", name="crop"),
    layer("Crop", "wider x", "b", name="crop"),
    layer("Concat", "a b", "both"),
]
TWO_LAYERS_IN_OPENCV = [
    inputs(a=(1, 2, 1, 1), x=(1, 2, 3, 3)),
    layer("Axpy", "a x x", "y"),
    layer("BatchNorm", "y", "z", "batch_norm_param { use_global_stats: false }"),
    layer("ReLU", "z", "z", name="relu"),
    conv("z", "out", name="named otherwise"),
]
REGIONS = (
    inputs(x=(1, 4, 6, 6), rois=(3, 5))
    + layer("ROIPooling", "x rois", "a", "roi_pooling_param { pooled_h: 2 pooled_w: 3 }")
    + layer(
        "PSROIPooling",
        "x rois",
        "b",
        "psroi_pooling_param { spatial_scale: 1 output_dim: 1 group_size: 2 }",
    )
)
GAIN = (
    "param { lr_mult: 1 } gain_param { gain: 2.5 way: UP inner { depth: 3 } } crop_param { axis: 1"
    " offset: 2 offset: 3 } convolution_param { bias_term: false weight_filler { type: 'msra' } }"
)


def make_calls(folder):
    rng = np.random.default_rng(0)

    def draw(*shape):
        return rng.normal(size=shape).astype(np.float32)

    def files(name, parts, weights_of=None):
        source = write(folder, *(weights_of or parts), name=f"{name}.prototxt")
        weights = write_random_weights(source, folder / f"{name}.caffemodel")
        return write(folder, *parts, name=source.name), weights

    def passing(*shape):
        return inputs(x=shape) + layer("Power")

    for_caffe = [part for part in IN_PLACE if '"side"' not in part]
    in_place, ssd = files("in_place", IN_PLACE, for_caffe), files("ssd", small_ssd())
    quirks = small_ssd("keep_top_k: 9").replace("clip: false", "img_size: 50")
    quirks = files("quirks", quirks.replace("min_size: 6", "min_size: 6.9"))
    nothing = files("nothing", small_ssd("keep_top_k: 4 confidence_threshold: 1"))
    sparse = files("sparse", small_ssd("keep_top_k: 50 confidence_threshold: 0.9"))
    classifier = files("classifier", [inputs(x=(1, 3, 6, 5)), fc(outputs=9)])
    maps = files("maps", [inputs(x=(1, 3, 9, 12)), conv(settings="num_output: 5 kernel_size: 3")])
    custom = write(folder, inputs(x=(2, 2)), layer("Gain", "x", "y z", GAIN, "gain"))
    stored = formats.StoredLayer("gain", {0: formats.StoredBlob(draw(3))})
    formats.write_weights(folder / "gain.caffemodel", formats.StoredWeights([stored]))
    keys = ["gain", "way", "depth", "axis", "offset", "bias_term", "type"]
    pictures = [draw(1, 3, 24, 32), draw(3, 3, 17, 50), draw(1, 3, 24, 32)]
    frame = rng.integers(0, 256, (48, 64, 3), np.uint8)
    prepared = {"setInputParams": (1 / 64, (32, 24), (104, 117, 123), True)}
    shapeless = 'layer { name: "in" type: "Input" top: "x" }' + layer("ReLU")
    two_inputs = inputs(a=(1, 2), b=(1, 2)) + layer("Concat", "a b")
    return {
        "description": (scripts.describe, in_place),
        "description of an SSD": (scripts.describe, ssd),
        "ids": (scripts.ids, files("two", TWO_LAYERS_IN_OPENCV)),
        "sizes": (scripts.sizes, in_place, [(3, 3, 6, 6)]),
        "sizes of an SSD": (scripts.sizes, ssd, [(2, 3, 17, 50)]),
        "sizes of two in one": (
            scripts.sizes,
            files("two", TWO_LAYERS_IN_OPENCV),
            [(1, 2, 1, 1), (1, 2, 3, 3)],
        ),
        "sizes of regions": (scripts.sizes, REGIONS, [(1, 4, 6, 6), (3, 5)]),
        "forms": (scripts.call_forms, in_place, draw(2, 3, 6, 6)),
        "every layer": (scripts.every_layer, in_place, draw(2, 3, 6, 6)),
        "readers": (scripts.from_buffers, *in_place, draw(1, 3, 6, 6)),
        "two inputs": (scripts.forward, two_inputs, {"b": draw(1, 2), "": draw(1, 2)}),
        "no declared shape": (scripts.several_sizes, shapeless, [draw(2, 3), draw(2, 1, 3, 4)]),
        "vector": (scripts.forward, passing(3), {"x": draw(3)}),
        "five axes": (scripts.forward, passing(1, 2), {"x": draw(1, 2, 3, 1, 2)}),
        "doubles": (scripts.scaled, passing(2, 3), rng.random((2, 3)), {"scalefactor": 3}),
        "one mean": (scripts.scaled, passing(1, 3, 2, 2), draw(2, 3, 2, 2), {"mean": 5}),
        "bytes": (
            scripts.scaled,
            passing(1, 3, 1, 2),
            frame[None, :3, :4],
            {"name": "x", "scalefactor": 0.25, "mean": (104, 117.5, 123)},
        ),
        "detections": (scripts.several_sizes, ssd, pictures),
        "padding": (scripts.several_sizes, sparse, pictures),
        "no detections": (scripts.several_sizes, nothing, pictures),
        "OpenCV's priors": (scripts.several_sizes, quirks, pictures),
        "colorization": (
            scripts.colorize,
            files("colorizer", COLORIZER, COLORIZER[:2]),
            draw(1, 1, 6, 7),
            rng.integers(-90, 90, (7, 2)),
        ),
        "HED": (
            scripts.find_edges,
            files("edges", EDGES, EDGES[:3]),
            [draw(1, 3, 8, 8), draw(1, 3, 5, 9), draw(1, 3, 8, 8), draw(2, 3, 4, 4)],
        ),
        "custom": (scripts.custom_type, (custom, folder / "gain.caffemodel"), draw(2, 2), keys),
        "detect": (scripts.use_model, "DetectionModel", ssd, frame, prepared, "detect", 0.4),
        "detect nothing": (scripts.use_model, "DetectionModel", nothing, frame, {}, "detect"),
        "classify": (
            scripts.use_model,
            "ClassificationModel",
            classifier,
            frame,
            {
                "setInputScale": [0.01],
                "setInputCrop": [True],
                "setEnableSoftmaxPostProcessing": [1],
            },
            "classify",
        ),
        "predict": (
            scripts.use_model,
            "Model",
            maps,
            frame,
            {**prepared, "setInputSize": (16, 12), "setInputMean": [(1, 2, 3)]},
            "predict",
        ),
        "swapped, and other outputs": (
            scripts.use_model,
            "Model",
            in_place,
            frame,
            {"setInputSwapRB": [True], "setInputScale": [0.01], "setOutputNames": [["fc", "sum"]]},
            "predict",
            None,
        ),
        "NMS across classes": (scripts.nms_across_classes, ssd, frame),
        "segment": (scripts.use_model, "SegmentationModel", maps, frame, prepared, "segment"),
        "keypoints": (scripts.use_model, "KeypointsModel", maps, frame, prepared, "estimate", 2),
    }


def assert_alike(got, want, where):
    assert type(got) is type(want), where
    if isinstance(want, dict):
        for key in want:
            assert_alike(got[key], want[key], f"{where}/{key}")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), where
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_alike(*pair, f"{where}/{index}")
    elif isinstance(want, np.ndarray):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), where
        np.testing.assert_allclose(got, want, 1e-4, 1e-4, err_msg=where)
    else:
        assert got == (pytest.approx(want, rel=1e-4) if isinstance(want, float) else want), where


def test_scripts_get_what_opencv_4_gives_them(tmp_path, subtests):
    calls = make_calls(tmp_path)
    answers = ask_opencv4(tmp_path, calls.values())
    for (name, (script, *arguments)), want in zip(calls.items(), answers, strict=True):
        with subtests.test(name):
            assert_alike(script(dnn, *arguments), want, name)
