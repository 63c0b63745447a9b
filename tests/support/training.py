"""Nets, solvers and data for the tests of training."""

import h5py
import numpy as np

from torchcaffe.formats import schema

from .nets import layer, write
from .reference import record_all, require_recorded

SOLVERS = {
    "SGD": "base_lr: 0.1 momentum: 0.9",
    "Nesterov": "base_lr: 0.1 momentum: 0.8",
    "AdaGrad": "base_lr: 0.03 delta: 1e-5",
    "RMSProp": "base_lr: 0.005 rms_decay: 0.9 delta: 1e-5",
    "AdaDelta": "base_lr: 1 momentum: 0.9 delta: 1e-4",
    "Adam": "base_lr: 0.01 momentum: 0.8 momentum2: 0.95 delta: 1e-4",
}
POLICIES = {
    "fixed": "",
    "step": "gamma: 0.5 stepsize: 6",
    "exp": "gamma: 0.9",
    "inv": "gamma: 0.2 power: 0.75",
    "multistep": "gamma: 0.6 stepvalue: 4 stepvalue: 4 stepvalue: 10 stepvalue: 15",
    "poly": "power: 1.5",
    "sigmoid": "gamma: 0.3 stepsize: 8",
}
_FILLED = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" std: 0.2 }'


def dense(bottom, top, outputs, params=""):
    return layer(
        "InnerProduct",
        bottom,
        top,
        f"{params} inner_product_param {{ num_output: {outputs} {_FILLED} }}",
    )


def body(batch_norm=True):
    """With shared and frozen parameters, multipliers, and two losses."""
    shared = 'param { name: "w" lr_mult: 1.5 } param { name: "b" lr_mult: 2 decay_mult: 0 }'
    kernel = 'num_output: 4 kernel_size: 3 bias_term: false weight_filler { type: "msra" }'
    scale = 'scale_param { bias_term: true filler { type: "uniform" min: 0.5 max: 1.5 } }'
    return [
        layer("Convolution", "data", "conv", f"convolution_param {{ {kernel} }}"),
        layer("BatchNorm", "conv", "conv", name="bn") if batch_norm else "",
        layer("Scale", "conv", "conv", scale, name="scale"),
        layer("TanH", "conv", "conv", name="tanh"),
        dense("conv", "frozen", 6, "param { lr_mult: 0 } param { lr_mult: 0 decay_mult: 0 }"),
        dense("frozen", "first", 6, shared),
        layer("TanH", "first", "bent"),
        dense("bent", "second", 6, shared),
        dense("second", "scores", 3, "param { decay_mult: 3 }"),
        dense("first", "guess", 2),
        dense("first", "unused", 2),
        layer("Silence", "unused", ""),
        layer("SoftmaxWithLoss", "scores label", "loss"),
        layer("EuclideanLoss", "guess target", "distance", "loss_weight: 0.3"),
        layer("Accuracy", "scores label", "accuracy", "include { phase: TEST }"),
    ]


def samples(count=37):
    rng = np.random.default_rng(1)
    arrays = {
        "data": rng.normal(size=(count, 2, 5, 5)),
        "label": rng.integers(3, size=count),
        "target": rng.normal(size=(count, 2)),
    }
    return {name: values.astype(np.float32) for name, values in arrays.items()}


def write_hdf5(folder, *files):
    """Each file is a dict of arrays. Return the path of their list."""
    for index, arrays in enumerate(files):
        with h5py.File(folder / f"part{index}.h5", "w") as file:
            file.update(arrays)
    return write(folder, *(f"{folder}/part{i}.h5\n" for i in range(len(files))), name="files.txt")


def hdf5_layer(listing, batch, tops="data label target", settings=""):
    block = f'hdf5_data_param {{ source: "{listing}" batch_size: {batch} {settings} }}'
    return layer("HDF5Data", "", tops, block)


def write_net(folder, batch=4, batch_norm=True, count=37, name="net.prototxt"):
    source = hdf5_layer(write_hdf5(folder, samples(count)), batch)
    return write(folder, 'name: "Small"\n', source, *body(batch_norm), name=name)


def write_solver(folder, settings="", kind="SGD", policy="fixed", net="net", name="solver"):
    text = f'net: "{folder / net}.prototxt" type: "{kind}" {SOLVERS[kind]}\n'
    text += f'lr_policy: "{policy}" {POLICIES[policy]} {settings}\n'
    text += "" if "max_iter" in settings else "max_iter: 20\n"
    return write(folder, text, name=f"{name}.prototxt")


def ask_caffe(folder, *jobs):
    return [
        np.load(require_recorded(p)) for p in record_all(folder, jobs, "caffe_solver_worker.py")
    ]


def parameters(net, field="data"):
    return {
        f"{name}/{index}": getattr(blob, field).cpu().numpy().copy()
        for name, blobs in net.params.items()
        for index, blob in enumerate(blobs)
    }


def assert_follows(ours, recording, prefix):
    """Each array to 1e-4 of its largest value."""
    for key, values in ours.items():
        expected = recording[f"{prefix}{key}"]
        assert np.abs(values - expected).max() <= 1e-4 * np.abs(expected).max(), f"{prefix}{key}"


def datum(pixels, label=0):
    message = schema.bvlc().Datum(label=label)
    message.channels, message.height, message.width = pixels.shape
    if pixels.dtype == np.uint8:
        message.data = pixels.tobytes()
    else:
        message.float_data.extend(pixels.ravel().tolist())
    return message.SerializeToString()


def write_database(path, values, backend="LMDB"):
    """With the libraries themselves."""
    records = [(b"%08d" % index, value) for index, value in enumerate(values)]
    if backend == "LMDB":
        import lmdb

        with lmdb.open(str(path), map_size=2**30) as env, env.begin(write=True) as transaction:
            transaction.cursor().putmulti(records)
    else:
        import plyvel

        with plyvel.DB(str(path), create_if_missing=True, write_buffer_size=2**16) as database:
            for record in records:
                database.put(*record)
    return path


def data_layer(source, batch, backend="LMDB", transform="", tops="data label"):
    block = f'data_param {{ source: "{source}" batch_size: {batch} backend: {backend} }}'
    return layer("Data", "", tops, f"{block} transform_param {{ {transform} }}")
