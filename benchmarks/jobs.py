"""Writes the files that every runner of a job reads."""

import numpy as np

from benchmarks.peer import LEARNING_RATE
from tests.support.nets import inputs, layer, write
from tests.support.reference import MODELS
from tests.support.ssd_nets import write_random_weights
from torchcaffe import converters, formats
from torchcaffe.data.databases import new_database
from torchcaffe.data.datum import pixel_datum
from torchcaffe.graph.state import State

SOLVER = """net: "{}" base_lr: {} lr_policy: "fixed" momentum: 0.9 weight_decay: 0.0005
solver_mode: CPU"""


def inference(title, folder, prototxt, shape, weights=None, onnx=False):
    """A net at that input shape. Without weights, it gets random ones."""
    net = formats.read_definition(MODELS / prototxt).message
    net.layer[0].input_param.shape[0].dim[:] = shape
    if net.layer[-1].type == "DetectionOutput":  # so that random weights give NMS its full work
        net.layer[-1].detection_output_param.confidence_threshold = 0.01
    job = _files(title, folder, net, weights and MODELS / weights)
    job["input"] = folder / "input.npy"
    np.save(job["input"], np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32))
    last = net.layer[-1]
    job["output"] = last.top[0]
    job["last_layer"] = last.top[0] if last.type == "Convolution" else last.name
    if onnx:
        job["onnx"] = folder / "net.onnx"
        converters.convert(job["prototxt"], job["weights"], job["onnx"], verify=False)
    return job


def chain(folder, length):
    """So many TanH layers on four values, whose time is all overhead."""
    parts = [layer("TanH", f"b{index}", f"b{index + 1}") for index in range(length)]
    prototxt = write(folder, inputs(b0=(1, 1, 2, 2)), *parts, name="chain.prototxt")
    return inference(f"{length} TanH layers", folder, prototxt, (1, 1, 2, 2)) | {"is_chain": True}


def training(title, folder, prototxt, shape, lmdb=False):
    """The TRAIN net on one batch, which Input layers or an LMDB hold.

    A deploy net is made one for training: its Softmax becomes a loss, and its BatchNorms learn.
    """
    definition, rng = formats.read_definition(MODELS / prototxt).message, np.random.default_rng(0)
    state, net = State.of(definition, "train", 0, None), type(definition)()
    pixels = rng.integers(256, size=shape, dtype=np.uint8)
    labels = rng.integers(10, size=shape[0])
    source = net.layer.add(name="data", type="Input", top=["data", "label"])
    source.input_param.shape.add(dim=shape)
    source.input_param.shape.add(dim=shape[:1])
    net.layer.extend(
        spec
        for spec in definition.layer
        if state.keeps(spec) and spec.type not in ("Data", "Input", "Accuracy")
    )
    for spec in net.layer:
        spec.ClearField("param")  # torch.optim.SGD gets no multipliers
        if spec.type == "BatchNorm":
            spec.batch_norm_param.ClearField("use_global_stats")
        if spec.type == "Softmax":
            spec.type = "SoftmaxWithLoss"
            spec.bottom.append("label")
        if spec.type == "Dropout":  # it draws its mask as ever, but the runners can agree
            spec.dropout_param.dropout_ratio = 1e-12
    job = _files(title, folder, net)
    if lmdb:
        with new_database(folder / "lmdb", "lmdb") as put:
            for index in range(100 * shape[0]):
                item = index % shape[0]
                put(b"%08d" % index, pixel_datum(pixels[item], int(labels[item])))
        source.type, source.transform_param.scale = "Data", 1 / 256
        source.ClearField("input_param")
        settings = source.data_param
        settings.source, settings.backend = str(folder / "lmdb"), "LMDB"
        settings.batch_size = shape[0]
        formats.write_definition(job["prototxt"], net)
    job |= {"batch": folder / "batch.npz", "solver": folder / "solver.prototxt"}
    np.savez(job["batch"], data=pixels / np.float32(256), label=labels.astype(np.float32))
    job["solver"].write_text(SOLVER.format(job["prototxt"], LEARNING_RATE))
    job["output"] = net.layer[-1].top[0]
    return job


def _files(title, folder, net, weights=None):
    prototxt = folder / "net.prototxt"
    formats.write_definition(prototxt, net)
    if weights is None:
        weights = write_random_weights(prototxt, folder / "net.caffemodel")
    return {"title": title, "folder": folder, "prototxt": prototxt, "weights": weights}
