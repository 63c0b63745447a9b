"""Public models, as their authors published them, against real Caffe."""

import h5py
import numpy as np
import pytest
import torch
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

import torchcaffe

from .support.recording import as_dict, assert_close, relative_error
from .support.reference import (
    MODELS,
    draw_inputs,
    has_declared_inputs,
    listed_shapes,
    model_files,
    model_rows,
    needs_caffe,
    needs_shared,
    record,
    record_model,
    skip_unless_full,
    with_input_layers,
)

pytestmark = [needs_shared, pytest.mark.slow]

SLOWEST = [
    "alexnet/deploy",
    "bvlc-v0/imagenet_padding_layers",
    "bvlc-v1/caffenet_deploy",
    "caffenet/bvlc_caffenet_full_conv",
    "caffenet/deploy",
    "fcn8s/deploy",
    "fcn8s/train",
    "goturn/tracker",
    "lrcn/deploy_lstm",
    "resnet/ResNet-152-deploy",
    "vgg16/vgg-16",
    "waifu2x/cunet",
    "waifu2x/upconv_7",
]
AS_IN_BVLC = {"strict": True, "fork_options": "bvlc_crop"}  # HED's Crop is ambiguous

ROWS = [row for row in model_rows() if row["reference"] == "caffe"]
FED_BY_DATA = [row for row in ROWS if row["input"].startswith("data layers")]
DECLARED = [row for row in ROWS if has_declared_inputs(row)]


def name_of(row):
    return row["name"]


@needs_caffe
@pytest.mark.parametrize("row", DECLARED, ids=name_of)
def test_every_blob_matches_caffe(row, scratch, record_property):
    skip_unless_full(row["name"], *SLOWEST)
    prototxt, inputs = model_files(row)[0], draw_inputs(row)
    recorded, weights = record_model(row, inputs, scratch)

    net = torchcaffe.Net(prototxt, weights, **AS_IN_BVLC)
    net.forward(inputs)
    assert [f"data/{name}" for name in net.blobs] == [k for k in recorded if k.startswith("data/")]
    errors = {n: relative_error(blob.data, recorded[f"data/{n}"]) for n, blob in net.blobs.items()}
    del net
    model = torchcaffe.load(prototxt, weights, **AS_IN_BVLC)
    fast = torchcaffe.optimize(model)  # before an LSTM has a state to hand on
    plain, ordered = torchcaffe.to_torch(model), [inputs[name] for name in model.input_names]
    with torch.no_grad():
        for name, result in as_dict(model, model(**inputs)).items():
            errors[f"{name} of the module"] = relative_error(result, recorded[f"data/{name}"])
        for name, result in as_dict(model, plain(*map(torch.tensor, ordered))).items():
            errors[f"{name} of the stock form"] = relative_error(result, recorded[f"data/{name}"])
    for name, result in as_dict(model, fast(**inputs)).items():
        errors[f"{name} of the optimized copy"] = relative_error(result, recorded[f"data/{name}"])
    worst = max(errors, key=errors.get)
    record_property("relative_error", errors[worst])
    assert errors[worst] <= 1e-4, worst


@pytest.mark.parametrize("phase", ["train", "test"])
@pytest.mark.parametrize("row", FED_BY_DATA, ids=name_of)
def test_training_definitions_load_and_run(row, phase):
    skip_unless_full(row["name"], *SLOWEST)
    prototxt, weights = model_files(row)
    stages = ["test-on-test"] if "autoencoder" in row["name"] else []
    options = {"input_shapes": listed_shapes(row), "phase": phase, "stages": stages}
    model = torchcaffe.load(prototxt, weights, strict=True, **options)
    inputs = {name: torch.zeros(sizes) for name, sizes in model.input_shapes.items()}
    with torch.no_grad():
        results = as_dict(model, model(**inputs))
    assert list(results) == model.output_names
    assert all(result.isfinite().all() for result in results.values())


@needs_caffe
@pytest.mark.parametrize("row", [r for r in FED_BY_DATA if r["kind"] == "trained"], ids=name_of)
def test_trained_nets_with_data_layers_match_caffe(row, tmp_path):
    prototxt, weights = model_files(row)
    shapes = listed_shapes(row)
    np.savez(tmp_path / "inputs.npz", label=[3.0])
    job = {
        "prototxt": with_input_layers(prototxt, shapes, tmp_path),
        "inputs": tmp_path / "inputs.npz",
    }
    recorded = np.load(record(tmp_path, weights=weights, **job))

    net = torchcaffe.Net(prototxt, weights, input_shapes=shapes)
    net.forward({name: recorded[f"in/{name}"] for name in shapes})
    for name, blob in net.blobs.items():
        assert relative_error(blob.data, recorded[f"data/{name}"]) <= 1e-4, name


def test_dummy_data_stays_a_layer():
    model = torchcaffe.load(MODELS / "definitions/intel/resnet50_deploy.prototxt", device="meta")
    assert model.input_names == []
    assert next(iter(as_dict(model, model()).values())).shape[0] == 50


def test_half_precision_raw_data_is_the_float_model_rounded():
    stem = "HorizonalFinemapping"
    half, full = (
        torchcaffe.load(folder / f"{stem}.prototxt", folder / f"{stem}.caffemodel").state_dict()
        for folder in (
            MODELS / "trained/hyperlpr-finemap-fp16",
            MODELS / "trained/hyperlpr-finemap",
        )
    )
    for key, value in full.items():
        torch.testing.assert_close(half[key], value, rtol=2**-10, atol=2**-14)


def fields(content, number):
    """By protobuf's own parser, without any schema."""
    found = UnknownFieldSet(Empty.FromString(content))
    return [field.data for field in found if field.field_number == number]


def floats_on_the_wire(content):
    """Each layer's name and blobs, for today's layers, V1's and V0's."""
    layers = [(layer, 1, 7) for layer in fields(content, 100)]
    for layer in fields(content, 2):
        layers += [(old, 1, 50) for old in fields(layer, 1)] or [(layer, 4, 6)]
    for layer, name, number in layers:
        blobs = [b"".join(fields(blob, 5)) for blob in fields(layer, number)]
        if blobs:
            yield fields(layer, name)[0].decode(), blobs


def floats_in_hdf5(path):
    with h5py.File(path) as file:
        layers = [(name, blobs) for name, blobs in file["data"].items() if len(blobs)]
        return [(name, [x[()].tobytes() for x in blobs.values()]) for name, blobs in layers]


FLOAT32 = [r for r in model_rows() if r["kind"] == "trained" and "fp16" not in r["name"]]


@pytest.mark.parametrize("row", FLOAT32, ids=name_of)
def test_weights_of_any_fork_are_read(row):
    path = model_files(row)[1]
    layers = [layer for layer in torchcaffe.formats.read_weights(path).layers if layer.blobs]
    got = [(x.name, [blob.data.tobytes() for blob in x.blobs.values()]) for x in layers]
    want = floats_in_hdf5(path) if h5py.is_hdf5(path) else floats_on_the_wire(path.read_bytes())
    assert got and sorted(got) == sorted(want)


def test_outputs_stop_before_unsupported_layers():
    prototxt = MODELS / "definitions/mobilenet-ssd/train.prototxt"
    definition = torchcaffe.formats.read_definition(prototxt)
    definition.message.layer[0].type = "Data"
    definition.unknown[:] = [field for field in definition.unknown if field.layer]
    shapes = {"data": (1, 3, 300, 300), "label": (1, 1, 1, 8)}
    model = torchcaffe.load(definition, phase="train", input_shapes=shapes, outputs="conv0")
    assert model(torch.zeros(1, 3, 300, 300)).shape == (1, 32, 150, 150)


def test_mean_file():
    (path,) = MODELS.rglob("*.binaryproto")
    mean = torchcaffe.formats.read_blob(path)
    assert mean.shape == (1, 3, 256, 256)
    assert_close(mean.mean((0, 2, 3), dtype=np.float64), [104.009, 116.673, 122.674])
