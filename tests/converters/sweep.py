"""Every public net as stock form and as source, against the loaded module. See sweep-source."""

import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import torchcaffe
from torchcaffe import CaffeError, converters
from torchcaffe.converters.running import layers_of

from ..support.recording import as_dict, relative_error
from ..support.reference import has_declared_inputs, listed_shapes, model_files, model_rows
from .test_source import imported_by, run_ruff

TOLERANCE = 1e-4
SIDE = 99
# The index gives no shapes for these.
SHAPES = {
    "yufacedetect/v1.train": {"data": (1, 3, 320, 320), "label": (1, 1, 1, 8)},
    "mobilenet-ssd/train": {"data": (1, 3, 300, 300), "label": (1, 1, 1, 8)},
    "nvcaffe/resnet18_train_val": {"data": (1, 3, 224, 224), "label": (1,)},
}

# For each path on stdin, it runs that source on the inputs beside it.
RUNNER = """
import runpy, sys, torch
sys.modules["torchcaffe"] = sys.modules["caffe"] = None
for line in sys.stdin:
    stem = line.strip()
    model = [v for v in runpy.run_path(stem + ".py").values() if isinstance(v, type)][-1]().eval()
    model.load_state_dict(torch.load(stem + ".pt"))
    with torch.no_grad():
        torch.save(model(*torch.load(stem + ".in")), stem + ".out")
    print(flush=True)
"""


def loaded(row):
    """At a batch of 1. Without weights, pictures shrink too, where the net allows that."""
    listed = SHAPES.get(row["name"]) or listed_shapes(row)
    single = {name: (1, *sizes[1:]) for name, sizes in listed.items()}
    if "clip_markers" in single:  # its Reshape fixes the number of frames
        single = {name: (160, *sizes[1:]) for name, sizes in listed.items()}
    side = 67 if "clip_markers" in single else SIDE
    small = {name: (*x[:2], *(min(size, side) for size in x[2:])) for name, x in single.items()}
    options = {"fork_options": "bvlc_crop"} if row["name"] == "hed/deploy" else {}
    if "autoencoder" in row["name"]:
        options["stages"] = ["test-on-test"]
    if row["name"] in ("yufacedetect/v1.train", "mobilenet-ssd/train"):  # they have no TEST net
        return torchcaffe.load(*model_files(row), input_shapes=single, phase="train").eval()
    if row["kind"] == "definition":
        try:
            return torchcaffe.load(*model_files(row), input_shapes=small, **options)
        except CaffeError:
            pass
    return torchcaffe.load(*model_files(row), input_shapes=single, **options)


def drawn_inputs(model):
    inputs = {name: torch.rand(shape) for name, shape in model.input_shapes.items()}
    for name in {"label", "sim", "clip_markers"} & set(inputs):
        inputs[name].zero_()
    if "label" in inputs and inputs["label"].shape[-1] == 8:  # SSD's truth
        inputs["label"][...] = torch.tensor([0, 1, 0, 0.2, 0.2, 0.6, 0.7, 0])
    if "im_info" in inputs:
        inputs["im_info"][0] = torch.tensor([*inputs["data"].shape[2:], 1])
    return list(inputs.values())


def draw_weights(model, inputs):
    """Each product's result gets a deviation of 1, so that nothing saturates or dies out."""

    def level(layer, _, result):
        deviation = result.std().nan_to_num(1).clamp(min=1e-6)
        for tensor in layer.parameters():
            tensor /= deviation
        return result / deviation

    for name, tensor in model.state_dict().items():
        if tensor.squeeze().ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        elif re.search("bias|mean|shift", name.rpartition(".")[2]):
            tensor.normal_(0, 0.1)
        else:
            tensor.uniform_(0.8, 1.2)
    products = [m for m in model.children() if getattr(m, "weight", torch.ones(1)).ndim > 1]
    hooks = [layer.register_forward_hook(level) for layer in products]
    model(*inputs)
    for hook in hooks:
        hook.remove()


def error(model, got, want):
    got, want = as_dict(model, got), as_dict(model, want)
    return max(relative_error(got[name], want[name].numpy()) for name in want)


def errors(row, runner, stem):
    """Of the stock form, and then of the source."""
    model = loaded(row)
    inputs = drawn_inputs(model)
    if row["kind"] == "definition":
        draw_weights(model, inputs)
    plain = torchcaffe.to_torch(model)
    want, stock = model(*inputs), plain(*inputs)
    # Rounding reorders near ties in NMS. The conversion's own check gives both the same bottoms.
    chooses = any(layer.layer.shapes_depend_on_values for layer in layers_of(model))
    check = converters.to_source(model, f"{stem}.py", verify=chooses)
    yield check.relative if chooses else error(model, stock, want)

    assert imported_by(Path(f"{stem}.py")) == {"torch"}
    run_ruff(stem.parent)
    torch.save(inputs, f"{stem}.in")
    print(stem, file=runner.stdin, flush=True)
    assert runner.stdout.readline(), "the source did not run"
    got = torch.load(f"{stem}.out")
    yield max(check.relative, error(model, got, stock)) if chooses else error(model, got, want)


def main(pattern):
    warnings.simplefilter("ignore", torchcaffe.CaffeWarning)
    torch.set_grad_enabled(False)
    rows = [row for row in model_rows() if re.search(pattern, row["name"])]
    found = {}
    command, pipe = [sys.executable, "-I", "-c", RUNNER], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as runner:
        for row in rows:
            torch.manual_seed(0)
            group = row["kind"]
            if group == "definition":
                group = "deploy definitions" if has_declared_inputs(row) else "training definitions"
            results, note = found.setdefault(group, {}).setdefault(row["name"], []), ""
            with tempfile.TemporaryDirectory() as folder:
                try:
                    for value in errors(row, runner, Path(folder, "net")):
                        results.append(value)
                except CaffeError as refusal:
                    note = "refused: " + " ".join(str(refusal).split())[:400]
            print(row["name"], *(f"{value:.1e}" for value in results), note, flush=True)

    wrong = set()
    for group, nets in found.items():
        for index, form in enumerate(("stock form", "source")):
            done = {name: values[index] for name, values in nets.items() if len(values) > index}
            worst = max(done, key=done.get, default=None)
            wrong.update(name for name, value in done.items() if not value <= TOLERANCE)
            figure = f"; worst {done[worst]:.1e} ({worst})" if worst else ""
            print(f"{group}, {form}: {len(done)} of {len(nets)}{figure}")
    return f"past {TOLERANCE}: {', '.join(sorted(wrong))}" if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
