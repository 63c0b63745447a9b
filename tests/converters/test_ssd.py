"""Converting detectors, and nets whose weights or options say which fork they are from."""

import numpy as np
import pytest
import torch

import torchcaffe
from torchcaffe import ConversionError, formats
from torchcaffe.converters import (
    convert,
    from_state_dict,
    to_caffe,
    to_onnx,
    to_pt2,
    to_state_dict,
)
from torchcaffe.converters.onnx import nms as onnx_nms

from ..support import ssd_loops
from ..support.nets import conv, define, inputs, layer, write
from ..support.reference import (
    FULL,
    full_only,
    listed_shapes,
    model_files,
    model_rows,
    needs_shared,
)
from ..support.ssd_nets import detection_net, random_detection, small_ssd, write_random_weights
from .test_exports import run_onnx

cv2 = pytest.importorskip("cv2")

DETECTORS = [
    row
    for row in model_rows()
    if "DetectionOutput" in row.get("layer_types_outside_bvlc", "")
    and row["reference"] == "opencv4"
]


def run_in_opencv(path, given):
    net = cv2.dnn.readNet(str(path))
    for name, values in given.items():
        net.setInput(values, name)
    return net.forward()


def runs_everywhere(path, given):
    yield from run_onnx(path, given).values()
    if not cv2.__version__.startswith("4"):  # which has no NonMaxSuppression
        yield run_in_opencv(path, given)


@pytest.mark.parametrize("seed", range(40) if FULL else [26])
@pytest.mark.slow
def test_detection_output_in_onnx(seed, tmp_path):
    given, settings = random_detection(seed, ties=seed % 2)
    settings["nms_param"].pop("eta", None)
    to_onnx(torchcaffe.load(define(detection_net(given, settings))), tmp_path / "net.onnx")
    one_empty = given["conf"].copy()
    one_empty[0] = -np.inf
    for conf in (given["conf"], one_empty, given["conf"] - np.inf):
        want = ssd_loops.detections(**{**given, "conf": conf}, **settings)
        for got in runs_everywhere(tmp_path / "net.onnx", {**given, "conf": conf}):
            np.testing.assert_allclose(got, want, atol=1e-5)
            assert got.shape == want.shape


@pytest.mark.parametrize("flags", ["", "--free-size"][: 1 + FULL])
@pytest.mark.slow
def test_the_command_exports_a_whole_detector(flags, run, tmp_path):
    prototxt = write(tmp_path, small_ssd())
    weights = write_random_weights(prototxt, tmp_path / "net.caffemodel")
    assert "checked data" in run(f"convert net.prototxt net.caffemodel -o net.onnx {flags}")
    written = pytest.importorskip("onnx").load(tmp_path / "net.onnx")
    assert {node.domain for node in written.graph.node} == {""}
    assert [output.name for output in written.graph.output] == ["found"]
    x = torch.randn(3, 3, *((41, 19) if flags else (24, 32)))
    want = torchcaffe.load(prototxt, weights)(x).numpy()
    for got in runs_everywhere(tmp_path / "net.onnx", {"data": x.numpy()}):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, atol=1e-5)


@full_only
@pytest.mark.slow
def test_the_check_sees_a_wrong_nms(monkeypatch, tmp_path):
    survivors = onnx_nms._survivors
    monkeypatch.setattr(onnx_nms, "_survivors", lambda boxes, _, k: survivors(boxes, 0.01, k))
    with pytest.raises(ConversionError, match="'found'"):
        to_onnx(torchcaffe.load(define(small_ssd())), tmp_path / "net.onnx")


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"][: 1 + FULL])
@pytest.mark.slow
def test_an_export_may_end_before_nms(suffix, run, tmp_path):
    given, _ = random_detection(2)
    given = {
        "loc": given["loc"][:1, :4],
        "conf": np.ones((1, 2), "f"),
        "priors": given["priors"][..., :4],
    }
    write(tmp_path, detection_net(given, {"num_classes": 2, "code_type": "CENTER_SIZE"}))
    run(f"convert net.prototxt -o net{suffix} --no-nms")
    if suffix == ".onnx":
        results = run_onnx(tmp_path / "net.onnx", given)
    else:
        program = torch.export.load(tmp_path / "net.pt2").module()
        results = program(*map(torch.tensor, given.values()))
    corners, variances = given["priors"][0]
    want = ssd_loops.decoded(corners, given["loc"][0] * variances, "CENTER_SIZE")
    assert list(results) == ["found_boxes", "found_scores"]
    np.testing.assert_allclose(results["found_boxes"], want[None, None], atol=1e-6)
    assert results["found_scores"].tolist() == [[[1, 1]]]


@pytest.mark.parametrize(
    ("export", "text", "options", "words"),
    [
        (to_pt2, small_ssd(), {}, "no operator for NMS.*--no-nms"),
        (to_onnx, small_ssd(nms="eta: 0.9").replace("0.45", "0.6"), {}, "eta.*--no-nms"),
        (to_onnx, small_ssd("normalized_bbox: false"), {}, "normalized_bbox"),
        (to_onnx, small_ssd() + layer("Power", "found"), {"nms": False}, "other layers read"),
    ],
    ids=["pt2", "eta", "pixels", "read"],
)
def test_refused_exports(export, text, options, words, tmp_path):
    with pytest.raises(ConversionError, match=f"layer 'found' .*{words}"):
        export(torchcaffe.load(define(text)), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_onnx_keeps_a_tiny_eps(tmp_path):
    model = torchcaffe.load(define(inputs(x=(1, 2)), layer("Normalize", settings="norm_param {}")))
    to_onnx(model, tmp_path / "net.onnx")
    y = run_onnx(tmp_path / "net.onnx", {"x": np.array([[0, 0], [0, 1e-5]], "f")})["y"]
    np.testing.assert_allclose(y, [[0, 0], [0, 0.5**0.5]], 1e-5)


@needs_shared
@full_only
@pytest.mark.parametrize("row", DETECTORS, ids=lambda row: row["name"])
@pytest.mark.slow
def test_public_detectors_export(row, scratch, record_property):
    prototxt, weights = model_files(row)
    weights = weights or write_random_weights(prototxt, scratch / "drawn.caffemodel")
    record_property("relative_error", convert(prototxt, weights, scratch / "net.onnx").relative)
    ((name, shape),) = listed_shapes(row).items()
    picture = cv2.imread(str(prototxt.parents[2] / "images/astronaut.png"))
    scale = 1 if row["kind"] == "trained" else 1 / 128
    x = cv2.dnn.blobFromImage(picture, scale, shape[:1:-1], (104, 117, 123))
    want = torchcaffe.load(prototxt, weights)(x)[0, 0].numpy()
    for got in runs_everywhere(scratch / "net.onnx", {name: x}):
        assert got.shape == (1, 1, *want.shape)
        assert np.abs(got[0, 0, :, None] - want).max(2).min(0).max() <= 1e-4


def stored(path):
    layers = formats.read_weights(path).layers
    return {n.name: [b.data.ravel().tolist() for b in n.blobs.values()] for n in layers if n.blobs}


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize(
    ("kind", "settings", "blobs"),
    [
        ("Normalize", "norm_param { channel_shared: false }", [[2, 3]]),
        ("Normalize", "", [4]),
        ("BN", "", [[[[[2]], [[3]]]], [[[[4]], [[5]]]]]),
        ("BatchNorm", "", [[1, 2], [3, 4], [1], [5, 6], [7, 8]]),
        ("BatchNorm", "", [[1, 2], [3, 4], [9], [5, 6]]),
    ],
)
def test_weights_go_round_through_a_state_dict(kind, settings, blobs, declared, suffix, tmp_path):
    source = inputs(x=(1, 2, 2, 2)) if declared else layer("Data", "", "x")
    prototxt, weights = write(tmp_path, source, layer(kind, settings=settings)), tmp_path / "in"
    blobs = {i: formats.StoredBlob(np.array(blob, np.float32)) for i, blob in enumerate(blobs)}
    formats.write_weights(weights, formats.StoredWeights([formats.StoredLayer("y", blobs)]))
    model = torchcaffe.load(prototxt, weights, input_shapes={"x": (1, 2, 2, 2)})
    torch.testing.assert_close(to_state_dict(prototxt, weights), dict(model.state_dict()))
    convert(prototxt, weights, tmp_path / f"state{suffix}")
    from_state_dict(prototxt, tmp_path / f"state{suffix}", tmp_path / "out.caffemodel")
    assert stored(tmp_path / "out.caffemodel") == stored(weights)


@pytest.mark.slow
def test_the_command_takes_fork_options(run, tmp_path):
    block = "num_output: 1 kernel_size: 1 pad: 2 bias_term: false"
    write(tmp_path, inputs(x=(1, 1, 2, 3)), conv(settings=block), layer("Crop", "y x", "z"))
    torch.save({"y.weight": torch.ones(1, 1, 1, 1)}, tmp_path / "state.pt")
    run("convert net.prototxt state.pt -o net.pt2 --fork-option hed_crop")
    x = torch.rand(2, 1, 2, 3)
    torch.testing.assert_close(torch.export.load(tmp_path / "net.pt2").module()(x), x)


@pytest.mark.slow
def test_to_caffe_keeps_a_forks_fields_or_refuses(tmp_path):
    text = small_ssd() + layer(
        "Pooling", "a", "p", "pooling_param { kernel_size: 2 ceil_mode: false }"
    )
    model, x = torchcaffe.load(define(text)), torch.randn(1, 3, 24, 32)
    files = tmp_path / "out.prototxt", tmp_path / "out.caffemodel"
    to_caffe(model, x, *files)
    assert formats.read_definition(files[0]).message.layer == define(text).message.layer
    assert stored(files[1])["n"] == [[3] * 6]
    part = torch.nn.Sequential(torchcaffe.load(define(text), outputs="n"))
    with pytest.raises(ConversionError, match="Normalize layer is not in Caffe 1.0"):
        to_caffe(part, x, *files)
