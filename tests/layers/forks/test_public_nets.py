"""Public models from the forks, other than SSDs."""

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe.formats import read_definition, write_definition, write_weights

from ...support import fork_loops as loops
from ...support.fork_case import stored
from ...support.nets import define, layer
from ...support.opencv_judge import run_in_opencv4
from ...support.recording import as_dict, relative_error
from ...support.reference import (
    MODELS,
    draw_inputs,
    full_only,
    has_declared_inputs,
    model_files,
    model_rows,
    needs_opencv4,
    needs_shared,
)

pytestmark = needs_shared

ROWS = {
    row["name"]: row
    for row in model_rows()
    if row["reference"] != "caffe"
    and has_declared_inputs(row)
    and "Permute" not in row["layer_types_outside_bvlc"]
    and "int8" not in row["name"]
}


def files_of(name, folder):
    """A definition without weights gets random ones that keep its blobs at a steady size."""
    prototxt, weights = model_files(ROWS[name])
    if weights:
        return prototxt, weights
    rng, drawn = np.random.default_rng(0), {}
    for node in torchcaffe.graph.resolve(prototxt).nodes:
        drawn[node.name] = [
            rng.standard_normal(spec.shape, np.float32) / np.sqrt(np.prod(spec.shape[1:]))
            if "Conv" in node.type or node.type == "InnerProduct"
            else rng.uniform(0.5, 1, spec.shape)
            for spec in node.param_specs
        ]
        if node.name == "rpn_bbox_pred":
            drawn[node.name] = [blob / 100 for blob in drawn[node.name]]
    write_weights(folder / "drawn", stored(**{key: blobs for key, blobs in drawn.items() if blobs}))
    return prototxt, folder / "drawn"


def inputs_of(name):
    given = draw_inputs(ROWS[name])
    if "im_info" in given:
        given["im_info"] = np.float32([[*given["data"].shape[2:], 1]])
    return given


@pytest.mark.parametrize("name", ROWS)
def test_runs_without_values(name):
    net = torchcaffe.Net(*model_files(ROWS[name]), strict=True, device="meta")
    declared = {blob: net.blobs[blob].shape for blob in net.outputs}
    assert {blob: result.shape for blob, result in net.forward().items()} == declared


@full_only
@pytest.mark.parametrize("name", ROWS)
def test_runs_alike_in_both_drivers(name, scratch):
    files, given = files_of(name, scratch), inputs_of(name)
    results = torchcaffe.Net(*files, strict=True).forward(given)
    model = torchcaffe.load(*files, strict=True)
    with torch.no_grad():
        for blob, result in as_dict(model, model(**given)).items():
            assert result.std() > 0
            assert relative_error(result, results[blob].numpy()) <= 1e-4


@needs_opencv4
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if row["kind"] == "trained" else [full_only])
        for name, row in ROWS.items()
        if row["reference"] == "opencv4"
    ],
)
def test_matches_opencv(name, scratch, record_property):
    (prototxt, weights), given = files_of(name, scratch), inputs_of(name)
    definition = read_definition(prototxt)
    for axpy in (spec for spec in definition.message.layer if spec.type == "Axpy"):
        axpy.bottom[1], axpy.bottom[2] = axpy.bottom[2], axpy.bottom[1]  # OpenCV has a * y + x
    write_definition(scratch / "opencv.prototxt", definition)
    last = definition.message.layer[-2:]  # a final Softmax would hide much
    job = (scratch / "opencv.prototxt", weights, given, [spec.name for spec in last])
    (results,) = run_in_opencv4(scratch, [job])

    net = torchcaffe.Net(prototxt, weights, strict=True)
    net.forward(given)
    pairs = zip(last, results, strict=True)
    errors = [relative_error(net.blobs[spec.top[0]].data, want) for spec, want in pairs]
    record_property("relative_error", max(errors))
    assert max(errors) <= 1e-4


def astronaut(width, height):
    cv2 = pytest.importorskip("cv2")
    image = cv2.resize(cv2.imread(str(MODELS / "images/astronaut.png")), (width, height))
    return np.float32(image[None, :, :, ::-1].transpose(0, 3, 1, 2)) / 255


@pytest.mark.parametrize(
    ("name", "anchors"),
    [
        ("yoloface-50k/yoloface-50k", {8: [9, 14, 12, 17, 22, 21]}),
        (
            "yoloface-500k/yoloface-500k-v2",
            {
                32: [47, 60, 83, 97, 141, 149],
                16: [16, 24, 33, 25, 26, 41],
                8: [4, 6, 7, 10, 11, 15],
            },
        ),
    ],
)
def test_yolo_finds_the_face(name, anchors):
    """The anchors, by stride, are those of the models' Darknet configurations."""
    prototxt, weights = (MODELS / f"trained/{name}.{kind}" for kind in ("prototxt", "caffemodel"))
    net = torchcaffe.Net(prototxt, weights)
    height, width = net.blobs["data"].shape[2:]
    heads = {height // net.blobs[head].shape[2]: head for head in net.outputs}
    biases = [size for stride in heads for size in anchors[stride]]
    settings = (
        f"num_classes: 1 confidence_threshold: 0.5 mask_group_num: {len(heads)} biases: {biases} "
        f"anchors_scale: {list(heads)} mask: {list(range(len(biases) // 2))}"
    )
    block = f"yolov3_detection_output_param {{ {settings} }}"
    decoder = layer("Yolov3DetectionOutput", " ".join(heads.values()), "faces", block)
    faces = torchcaffe.load(define(prototxt.read_text(), decoder), weights)(
        astronaut(width, height)
    )
    # Where OpenCV's run of an SSD has it.
    assert loops.overlap(faces[0, 0, 0, 3:].tolist(), (0.35, 0.10, 0.53, 0.34), 0) > 0.5


def test_waifu2x_doubles_a_picture():
    cv2 = pytest.importorskip("cv2")
    large = astronaut(512, 512)[:, :, 40:220, 130:310]
    small = cv2.resize(large[0].transpose(1, 2, 0), (90, 90), interpolation=cv2.INTER_AREA)
    with torch.no_grad():
        result = torchcaffe.load(*files_of("waifu2x-upresnet10", None))(
            small.transpose(2, 0, 1)[None]
        )
    inner = slice((180 - result.shape[2]) // 2, (180 + result.shape[2]) // 2)
    cubic = cv2.resize(small, (180, 180), interpolation=cv2.INTER_CUBIC).transpose(2, 0, 1)[None]
    ours, plain = (
        np.square(picture - large[:, :, inner, inner]).mean()
        for picture in (result.numpy(), cubic[:, :, inner, inner])
    )
    assert ours < plain


def test_hed_has_its_published_offsets():
    prototxt = MODELS / "definitions/hed/deploy.prototxt"
    with pytest.raises(torchcaffe.DefinitionError, match="hed_crop"):
        torchcaffe.load(prototxt, device="meta")
    model = torchcaffe.load(prototxt, device="meta", fork_options=["hed_crop"])
    crops = [child.layer.offset for child in model.children() if child.layer.type == "Crop"]
    assert crops == [(n, n) for n in (34, 35, 36, 38, 42)]


def test_nvcaffes_resnet_has_the_slope_that_its_gradients_promise():
    definition = read_definition(MODELS / "definitions/nvcaffe/resnet18_train_val.prototxt")
    for spec in definition.message.layer:  # so that a small picture will do
        if spec.type == "Pooling" and spec.pooling_param.pool == spec.pooling_param.AVE:
            spec.pooling_param.Clear()
            spec.pooling_param.MergeFrom(type(spec.pooling_param)(pool="AVE", global_pooling=True))
    given = {
        "data": torch.randn(3, 3, 48, 48).double(),
        "label": torch.tensor([3.0, 7, 1]).double(),
    }
    shapes = {name: values.shape for name, values in given.items()}
    model = torchcaffe.load(definition, phase="train", input_shapes=shapes, dtype=torch.float64)
    before = as_dict(model, model(**given))["loss"]
    before.backward()
    norms = [parameter.grad.norm() for parameter in model.parameters()]
    assert min(norms) > 1e-6
    with torch.no_grad():  # a step of one length for each, so that none hides behind another
        for parameter, norm in zip(model.parameters(), norms, strict=True):
            parameter += 1e-9 * parameter.grad / norm
        after = as_dict(model, model(**given))["loss"]
    assert (after - before).item() / 1e-9 == pytest.approx(sum(norms).item(), rel=1e-4)


def test_intels_quantised_net_is_refused():
    path = MODELS / "definitions/intel/faster_rcnn_int8_full_conv.prototxt"
    with pytest.raises(torchcaffe.UnsupportedError, match="quantization_param"):
        torchcaffe.load(path)
