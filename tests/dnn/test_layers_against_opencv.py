"""Small nets on torchcaffe.dnn, beside real OpenCV 4 and beside what they were trained for."""

import numpy as np
import pytest

import torchcaffe
from torchcaffe import dnn
from torchcaffe.formats import write_weights

from ..support import opencv_scripts as scripts
from ..support.fork_case import stored
from ..support.nets import inputs, layer, write
from ..support.opencv_judge import ask_opencv4
from ..support.reference import needs_opencv4
from .test_against_opencv import assert_alike

pytestmark = [needs_opencv4, pytest.mark.slow]

MAPS, MEANS, ONE = (2, 4, 6, 6), (2, 4, 1, 1), (1, 2, 7, 5)
STATISTICS = [(4,), (4,), (1,)]


def one(kind, block="", settings="", blobs=(), **shapes):
    """A net's layers, the shapes of the blobs of its layer y, and those of its inputs."""
    shapes = shapes or {"x": MAPS}
    text = f"{block}_param {{ {settings} }}" if block else settings
    return layer(kind, " ".join(shapes), "y", text), blobs, shapes


def unpooling(kernel, stride, pad, bottoms="p mask"):
    window = f"pooling_param {{ kernel_size: {kernel} stride: {stride} pad: {pad} }}"
    sizes = {"k": kernel, "stride": stride, "pad": pad}
    fields = " ".join(f"pool_{name}_{axis}: {n}" for name, n in sizes.items() for axis in "hw")
    undo = layer("MaxUnpool", bottoms, settings=f"any_param {{ {fields} }}")
    return layer("Pooling", "x", "p mask", window) + undo, (), {"x": ONE}


def before_power(text):
    """OpenCV gives a MAX Pooling that nothing reads a second top."""
    return text + layer("Power", "y", "z"), (), {"x": MAPS}


def with_weights(kind, settings, weight=(4, 4, 3, 3)):
    return one(kind, "convolution", f"num_output: 4 kernel_size: 3 {settings}", [weight, (4,)])


PLAIN = "Identity HardSwish Swish Mish ELU BNLL AbsVal Exp Sigmoid TanH ReLU6 Power Softmax MVN"
AS_IN_OPENCV = [
    *map(one, PLAIN.split()),
    (layer("Identity", "x g", "y z"), (), {"x": MAPS, "g": MAPS}),
    *(unpooling(*window) for window in [(2, 2, 0), (3, 2, 1), (2, 1, 0), (2, 2, 0, "p mask x")]),
    *(
        one("Eltwise", "eltwise", settings, x=x, g=g)
        for settings in ("coeff: [2, -3]", "operation: PROD", "operation: MAX", "")
        for x, g in [(MAPS, MEANS), (MEANS, MAPS), ((2, 4, 5), (2, 4, 1))]
    ),
    one("Eltwise", x=MAPS, g=MEANS, h=MAPS),
    *(
        one("Scale", "scale", f"axis: {axis}", x=MAPS, g=g)
        for axis, g in [(0, MEANS), (0, (2, 4)), (1, (1, 4, 1, 1)), (2, (1, 1, 6, 6)), (-1, (1, 1))]
    ),
    *(
        one("Reshape", "reshape", f"shape {{ dim: {dims} }} {more}", x=(batch, 4, 6, 6))
        for dims, more in [([1, 144], ""), ([36], ""), ([1, 4], "num_axes: 2"), ([1, -1], "")]
        for batch in (1, 2)
    ),
    *(
        before_power(layer("Pooling", settings=f"pooling_param {{ pool: {pool} {settings} }}"))
        for pool in ("MAX", "AVE")
        for settings in (
            "kernel_size: 1 stride: 2",
            "kernel_h: 3 kernel_w: 2 stride: 3",
            "kernel_size: 2 stride: 5 pad: 1",
            "global_pooling: true",
        )
    ),
    one("MVN", "mvn", "normalize_variance: false", x=(2, 5, 3)),
    one("Normalize", x=(2, 5)),
    one("LRN", "lrn", "alpha: 0.5"),
    one("LRN", "lrn", "alpha: 0.5 local_size: 3 norm_region: WITHIN_CHANNEL"),
    one("Power", "power", "power: 2"),
    one("Reorg", "reorg", "stride: 2"),
    one("PReLU", blobs=[(4,)]),
    one("InnerProduct", "inner_product", "num_output: 3 axis: 2", [(3, 36), (3,)]),
    with_weights("Convolution", "stride: 2 group: 2", (4, 2, 3, 3)),
    with_weights("Deconvolution", "stride: 2"),
    one("Dropout", settings="phase: TRAIN"),
    one("Dropout", settings="phase: TRAIN dropout_param { scale_train: false }"),
    one("Dropout", "dropout", "sample_weights_test: true"),
    before_power(layer("Dropout", settings="include { phase: TRAIN }")),
    one("BatchNorm", settings="phase: TRAIN", blobs=STATISTICS),
    one("BatchNorm", "batch_norm", "use_global_stats: false", STATISTICS, x=(1, 4, 6, 6)),
]
# The settings that docs/opencv.md says OpenCV passes over.
AS_TRAINED = [
    one("LRN"),
    one("LRN", "lrn", "alpha: 1 k: 2"),
    one("Log", "log", "base: 2 shift: 9"),
    one("Concat", "concat", "concat_dim: 0", x=MAPS, g=MAPS),
    one("MVN", "mvn", "eps: 0.5"),
    one("Swish", "swish", "beta: 2"),
    one("ReLU6", "relu6", "negative_slope: 0.2"),
    one("Normalize"),
    one("Reorg", "reorg", "stride: 2 reverse: true"),
    one("InnerProduct", "inner_product", "num_output: 3 transpose: true", [(144, 3), (3,)]),
    one("Scale", "scale", "axis: 0 bias_term: true", [(2, 4)], x=MAPS, g=(2, 4)),
    one("Pooling", "pooling", "kernel_h: 1 kernel_w: 3 stride: 2 pad_h: 0 pad_w: 1"),
    with_weights("Deconvolution", "dilation: 2"),
    before_power(layer("TanH") + layer("AbsVal", "y", "y", "include { phase: TRAIN }", "abs")),
]


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    """Each net's files and inputs, and OpenCV's result and sizes."""
    folder, rng, jobs = tmp_path_factory.mktemp("nets"), np.random.default_rng(0), []
    for index, (text, blobs, shapes) in enumerate(AS_IN_OPENCV + AS_TRAINED):
        prototxt, weights = write(folder, inputs(**shapes), text, name=str(index)), ""
        if blobs:
            weights = folder / f"{index}.caffemodel"
            write_weights(weights, stored(y=[rng.uniform(0.5, 1.5, shape) for shape in blobs]))
        given = {name: rng.normal(0, 2, shape).astype("f") for name, shape in shapes.items()}
        jobs.append(((prototxt, weights), given))
    answers = ask_opencv4(folder, [(scripts.sizes_and_result, *job) for job in jobs])
    return list(zip(jobs, answers, strict=True))


@pytest.mark.filterwarnings("ignore:.*last window is empty and gives NaN")
@pytest.mark.parametrize("index", range(len(AS_IN_OPENCV)))
def test_as_in_opencv(index, judged):
    job, want = judged[index]
    assert_alike(scripts.sizes_and_result(dnn, *job), want, AS_IN_OPENCV[index][0])


@pytest.mark.parametrize("index", range(len(AS_TRAINED)))
def test_as_trained(index, judged):
    ((prototxt, weights), given), (*_, theirs) = judged[len(AS_IN_OPENCV) + index]
    (trained,) = torchcaffe.Net(prototxt, weights or None).forward(given).values()
    got = scripts.forward(dnn, (prototxt, weights), given)
    np.testing.assert_allclose(got, trained, 1e-5, 1e-5)
    assert got.shape != theirs.shape or not np.allclose(got, theirs, 1e-3, 1e-3)
