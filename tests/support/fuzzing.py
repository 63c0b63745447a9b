"""Targets for the parsing that we wrote, with their seeds and mutations.

On any bytes, a target must return, or raise one of ALLOWED.
"""

import re
import warnings
from contextlib import suppress
from unittest import mock

import numpy as np
import torch

import torchcaffe
from torchcaffe import converters, dnn, formats, solvers
from torchcaffe.data import datum, hdf5_layers, window_layer
from torchcaffe.data.image_list import ImageList
from torchcaffe.dnn.custom_params import layer_params
from torchcaffe.formats import schema, solver_state
from torchcaffe.solvers.settings import SolverFile

from .fork_cases import CASES as FORK_CASES
from .nets import conv, define, fc, inputs, layer
from .recording import CASES
from .reference import ROOT
from .ssd_nets import small_ssd
from .training import POLICIES, SOLVERS

ALLOWED = (torchcaffe.CaffeError, FileNotFoundError)
NUMBERS = [str(n) for n in (0, 1, 2, 3, -1, -2, 7, 31, 33, 2**16, 2**31 - 1, 2**32 - 1, -(2**31))]
NUMBERS += [str(2**63 - 1), "1e38", "1e-45", "nan", "inf"]
MARKS = [*"{}<>[]:,;#'\"\\\n", '""', '"x"', '"y"', "true", "false", "\0", "\ufeff", "é"]
SMALL_NET = [inputs(x=(1, 2, 3, 3)), conv(), layer("BatchNorm", "y", "n"), fc("n", "z")]


def attempt(function, *args, **options):
    with suppress(*ALLOWED), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args, **options)


def prototxt(path):
    if (definition := attempt(formats.read_definition, path)) is None:
        return
    attempt(torchcaffe.load, definition, phase="train", device="meta", fork_options="hed_crop")
    attempt(converters.draw, definition, path.with_name("net.dot"))
    attempt(dnn.readNetFromCaffe, path)
    for origin in {field.layer for field in definition.unknown} & set(definition.origins) - {None}:
        attempt(layer_params, definition, origin)


def binary(path):
    with mock.patch("torchcaffe.formats.caffemodel._LARGE", 0):
        attempt(formats.read_weights, path)
    if weights := attempt(formats.read_weights, path):
        attempt(torchcaffe.load, define(*SMALL_NET), weights)
    attempt(formats.read_blob, path)
    attempt(solver_state.read_solver_state, path)
    attempt(lambda: datum.datum_pixels(datum.parse_datum(path.read_bytes()), None))


def solver(path):
    def follow_schedule():
        optimizer, scheduler = solvers.from_solver(path, torch.nn.Linear(1, 1))
        for _ in range(3):
            optimizer.step()
            scheduler.step()

    if file := attempt(SolverFile, path):
        attempt(file.nets)
        attempt(file.snapshot_prefix)
        attempt(follow_schedule)


def lists(path):
    if images := attempt(ImageList, path):
        assert len(list(images.entries(range(len(images))))) == len(images)
    attempt(hdf5_layers._listed_files, str(path))
    attempt(window_layer._read_windows, schema.text().WindowDataParameter(source=str(path)))


def prototxt_seeds(folder):
    files = [*sorted(CASES.glob("*/*.prototxt")), ROOT / "examples/fashion_mnist/net.prototxt"]
    old = """input: "x" input_dim: [1, 1, 4, 4]
    layers { layer { name: "p" type: "padding" pad: 1 } bottom: "x" top: "p" }
    layers { layer { name: "c" type: "conv" num_output: 2 kernelsize: 3 } bottom: "p" top: "c" }"""
    custom = inputs(x=(2, 2)) + layer("Gain", settings="gain_param { a: [1, 2] b { c: 'd' } }")
    crop = "".join([*SMALL_NET[:2], layer("Deconvolution", "y", "d"), layer("Crop", "d x", "c")])
    texts = [*(file.read_text() for file in files), *(case.text for case in FORK_CASES.values())]
    return [text.encode() for text in (*texts, small_ssd(), old, custom, crop)]


def binary_seeds(folder):
    net = torchcaffe.Net(define(*SMALL_NET))
    net.save(folder / "seed0", diff=True)
    formats.write_blob(folder / "seed1", np.ones((1, 2, 1, 2)))
    state = solver_state.SolverState(3, "a", 1, [formats.StoredBlob(np.ones((2, 1)))])
    solver_state.write_solver_state(folder / "seed2", state, as_hdf5=False)
    old = schema.bvlc().NetParameter()
    old.layers.add(name="y").blobs.add(num=1, channels=1, height=1, width=2, data=[1, 2])
    old.layers.add().layer.blobs.add(num=1, channels=1, height=1, width=1, double_data=[1])
    records = [datum.pixel_datum(np.ones((1, 2, 2), kind), 1) for kind in (np.uint8, np.float32)]
    files = [(folder / f"seed{index}").read_bytes() for index in range(3)]
    return [*files, old.SerializeToString(), *records]


def solver_seeds(folder):
    nets = f"net_param {{ {''.join(SMALL_NET)} }} test_iter: 1 test_interval: 2 test_state {{ }}"
    rest = 'base_lr: 0.1 iter_size: 2 clip_gradients: 1 weight_decay: 0.1 snapshot_prefix: "a"'
    texts = [
        f'type: "{kind}" {SOLVERS[kind]} lr_policy: "{name}" {POLICIES[name]} max_iter: 2 {rest}'
        for kind, name in zip([*SOLVERS, "SGD"], POLICIES, strict=True)
    ]
    return [text.encode() for text in (*texts, f"{nets} solver_type: ADAM", 'net: "a" ' + rest)]


def lists_seeds(folder):
    windows = b"# 0\na.png\n3\n8\n8\n2\n1 0.9 0 0 3 3\n0 0.1 1 1 4 4\n"
    return [b"a b.png 1\r\nc.png\t-2\n\nd.png 0.5\ne\n", b"a.h5 b.h5\n", windows]


TARGETS = {
    "prototxt": (prototxt, prototxt_seeds),
    "binary": (binary, binary_seeds),
    "solver": (solver, solver_seeds),
    "lists": (lists, lists_seeds),
}


def mutated(target, content, rng):
    """A few edits, of bytes for binary files and of tokens for text."""
    if target == "binary":
        parts, words = [bytes([b]) for b in content], [bytes([b]) for b in range(256)]
    else:
        parts = re.findall(rb'"[^"\n]*"|[\w.+-]+|\s+|.', content, re.DOTALL)
        words = [word.encode() for word in MARKS]
    for _ in range(rng.randint(1, 3) if parts else 0):
        numeric = [i for i, part in enumerate(parts) if part[:1] in b"-0123456789" and part]
        blocks = [i for i, part in enumerate(parts) if part == b"{"]
        place, choice = rng.randrange(len(parts)), rng.random()
        if target != "binary" and numeric and choice < 0.45:
            parts[rng.choice(numeric)] = rng.choice(NUMBERS).encode()
        elif target != "binary" and blocks and choice < 0.75:
            place = rng.choice(blocks)
            block = b"".join(parts[max(place - 2, 0) : place]).decode(errors="replace")
            parts[place] += _a_field(block.strip(), rng).encode()
        elif choice < 0.9:
            parts[place] = rng.choice([b"", rng.choice(words), rng.choice(parts)])
        else:
            parts[place:place] = parts[rng.randrange(len(parts)) :][: rng.randint(1, 30)]
    return b"".join(parts)


def _a_field(block, rng):
    """A setting that such a block may have."""
    message = schema.text().LayerParameter.DESCRIPTOR
    if block in message.fields_by_name:
        message = message.fields_by_name[block].message_type or message
    field = rng.choice(list(message.fields))
    if field.message_type:
        return f" {field.name} {{ }} "
    if field.enum_type:
        return f" {field.name}: {rng.choice(list(field.enum_type.values)).name} "
    words = {field.TYPE_BOOL: ["true", "false"], field.TYPE_STRING: ['"x"', '"y"', '""']}
    return f" {field.name}: {rng.choice(words.get(field.type, NUMBERS))} "
