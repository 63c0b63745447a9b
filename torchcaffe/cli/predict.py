"""`torchcaffe predict`."""

import argparse
import re
import sys
import zipfile
from collections import defaultdict
from pathlib import Path
from urllib.parse import quote

import numpy as np

from ..core.arrays import Array
from ..core.options import add_allow_python, add_net_options, net_options
from ..core.picture_options import add_input_options
from ..core.shapes import count, show
from ..errors import CaffeError, ShapeError, UsageError, printable, quoted
from ..formats.files import FilePath, check_destination, refuse_overwriting, replacing
from ..graph.dialects import add_fork_option
from ..module import load
from ..runtime import optimize
from ..runtime.net_module import NetModule
from .predict_boxes import Detector, add_box_options, picture_destinations
from .predict_labels import Labels, read_labels
from .predict_transform import Reader, readers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prototxt")
    parser.add_argument("weights")
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="input",
        help="images or .npy arrays, run in turn; for several inputs, NAME=FILE for each",
    )
    parser.add_argument("--device", default="cpu", help="such as cuda or cuda:1 (default: cpu)")
    parser.add_argument(
        "--strict",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="refuse a layer that the weights leave out, rather than run its fillers",
    )
    add_input_options(parser)
    group = parser.add_argument_group("results")
    group.add_argument(
        "--blob",
        action="append",
        metavar="NAME",
        help="a blob to report instead of the net's outputs; repeat for several",
    )
    group.add_argument("--labels", metavar="FILE", help="class names, one a line, or a label map")
    group.add_argument("--top", type=int, default=5, help="how many classes to print (default: 5)")
    group.add_argument(
        "-o",
        "--save",
        metavar="FILE",
        help="write the blobs to a .npz file by name, or one blob to a .npy file",
    )
    add_box_options(parser)
    add_net_options(parser)
    add_fork_option(parser)
    add_allow_python(parser)


def run(args: argparse.Namespace) -> int:
    if args.top < 1:
        raise UsageError("--top must be at least 1")
    options = {"outputs": args.blob, "strict": args.strict, "device": args.device}
    options |= {"fork_options": args.fork_options, "allow_python": args.allow_python}
    loaded = load(args.prototxt, args.weights, **options, **net_options(args))
    loaded.requires_grad_(False)
    # The copy computes as in TEST, and a Python layer may hold what cannot be copied.
    model = loaded if loaded.training or args.allow_python else optimize(loaded)
    runs, labels = _runs(model, args.inputs), read_labels(args.labels)
    reading = readers(loaded, runs, args)
    detector = Detector(loaded, labels, args)
    sources = [args.prototxt, args.weights, args.labels, args.train_val]
    sources += [reader.mean_file for reader in reading.values()]
    sources += [path for files in runs for path in files.values()]
    if args.save:
        _check_destination(args, model, sources)
    drawings = picture_destinations(args, detector, runs, sources)
    for reader in dict.fromkeys(reading.values()):
        print(reader.description, file=sys.stderr)

    saved: dict[str, list[Array]] = defaultdict(list)
    for files, drawing in zip(runs, drawings, strict=True):
        chosen = {name: reading[name, path] for name, path in files.items()}
        results = _run_model(model, files, chosen)
        boxes = detector.boxes(results, files, chosen)
        widths = {_scores(blob).shape[1] for blob in results.values()}
        if labels and not boxes and len(labels) not in widths:
            shapes = ", ".join(f"{name!r} {show(blob.shape)}" for name, blob in results.items())
            raise UsageError(f"{args.labels} has {len(labels)} labels, but the blobs are {shapes}")
        print(printable(", ".join(files.values())))
        for name, blob in results.items():
            if name in boxes:
                detector.print(name, boxes[name])
            else:
                _print_blob(printable(name), blob, labels, args.top)
            if args.save:
                saved[name].append(blob)
        if drawing:
            detector.draw(files, boxes, drawing)
    if args.save:
        _save(args.save, {name: _joined(name, parts) for name, parts in saved.items()})
    return 0


def _runs(model: NetModule, given: list[str]) -> list[dict[str, str]]:
    """The file of each input, for each run."""
    names = model.input_names
    named = {name: path for name, _, path in (text.partition("=") for text in given) if path}
    if sorted(named) == sorted(names) and len(given) == len(names):
        return [{name: named[name] for name in names}]
    if len(names) != 1:
        raise UsageError(
            f"the net's inputs are {quoted(names)}; give NAME=FILE once for each, or choose with "
            "--blob a result that needs only one"
        )
    return [{names[0]: path} for path in given]


def _run_model(
    model: NetModule, files: dict[str, str], chosen: dict[str, Reader]
) -> dict[str, Array]:
    inputs = [chosen[name].read(path) for name, path in files.items()]
    try:
        results = model(*inputs)
    except CaffeError as error:
        raise type(error)(f"{', '.join(files.values())}: {error}") from None
    if not isinstance(results, dict):
        results = {model.output_names[0]: results}
    return {name: tensor.numpy(force=True) for name, tensor in results.items()}


def _scores(blob: Array) -> Array:
    """One row of class scores for each item; no columns if the blob is not such."""
    is_scores = blob.ndim >= 2 and count(blob.shape[2:]) == 1
    return blob.reshape(blob.shape[:2]) if is_scores else np.empty((0, 0))


def _print_blob(name: str, blob: Array, labels: Labels, top: int) -> None:
    scores = _scores(blob)
    if not scores.size:
        if blob.size <= 1:
            print(f"  {name}:", *(f"{value:.6g}" for value in blob.flat))
        else:
            summary = f"min {blob.min():.6g}, mean {blob.mean():.6g}, max {blob.max():.6g}"
            print(f"  {name}: shape {show(blob.shape)}, {summary}")
    for item, row in enumerate(scores):
        print(f"  {name}[{item}]:" if len(scores) > 1 else f"  {name}:")
        for index in np.argsort(-row, kind="stable")[:top]:
            label = f"  {labels.get(index, '')}" if len(labels) == len(row) else ""
            print(f"    {row[index]:10.6f}  {index:{len(str(len(row) - 1))}d}{label}")


def _check_destination(
    args: argparse.Namespace, model: NetModule, sources: list[FilePath | None]
) -> None:
    suffix = Path(args.save).suffix
    if suffix not in (".npy", ".npz"):
        raise UsageError(f"{args.save}: --save takes a name that ends in .npz or .npy")
    if suffix == ".npy" and len(model.output_names) != 1:
        raise UsageError(
            f"{args.save}: a .npy file holds one blob, but there are {quoted(model.output_names)}; "
            "choose one with --blob, or save a .npz file"
        )
    refuse_overwriting(args.save, sources)
    check_destination(args.save)


def _joined(name: str, parts: list[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    if len({part.shape[1:] for part in parts}) > 1:
        raise ShapeError(f"{name!r} differs in shape between the inputs; save them one at a time")
    return np.concatenate([np.atleast_1d(part) for part in parts])


def _save(path: str, blobs: dict[str, Array]) -> None:
    with replacing(path) as temporary:
        if temporary.suffix == ".npy":
            np.save(temporary, next(iter(blobs.values())))
            return
        # np.savez would take a blob called "file" for its own argument.
        with zipfile.ZipFile(temporary, "w") as archive:
            for name, blob in blobs.items():
                with archive.open(f"{_member_name(name)}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, blob)


def _member_name(blob: str) -> str:
    """Percent-encoded where, unzipped, it would lead out of the folder."""
    is_plain = blob.isprintable() and not re.search(r"^/|\.\.|[\\:]", blob)
    return blob if is_plain else quote(blob, safe="").replace(".", "%2E")
