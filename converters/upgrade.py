"""Rewrites old nets, weights, solvers and pickled modules in today's form."""

import shutil
from pathlib import Path

from google.protobuf.message import DecodeError

from torchcaffe.core.blob import to_tensor
from torchcaffe.errors import DefinitionError, FormatError, UnsupportedError, UsageError
from torchcaffe.formats import StoredWeights, read_weights, schema, write_definition
from torchcaffe.formats.files import FilePath, read_prototxt, refuse_overwriting, replacing
from torchcaffe.formats.prototxt import is_solver, parse_definition, parse_solver
from torchcaffe.formats.upgrade import upgrade_net
from torchcaffe.graph.reading import definition_in, is_whole_model

from .check import mismatch
from .destinations import (
    HDF5_SUFFIXES,
    TEXT_SUFFIXES,
    holds_binary,
    keep_trained,
    require_place_for_text,
    require_place_for_weights,
)
from .old_pickles import is_pickle, upgrade_pickle


def upgrade(source: FilePath, output: FilePath, *, allow_python: bool = False) -> str:
    """Upgrade a file, whose content says what it is.

    Return "net", "weights", "solver" or "pickle". A pickle can run any code as it is opened, so it
    needs `allow_python`. For an `output` named .prototxt, a caffemodel gives the net that it holds.
    """
    refuse_overwriting(output, [source])
    if is_pickle(source):
        if not allow_python:
            raise UnsupportedError(
                f"{source}: this is a pickle, and opening one runs whatever code it names; if you "
                "trust it, pass allow_python=True, or --allow-python"
            )
        _require_place_for_pickle(output)
        upgrade_pickle(source, output)
        return "pickle"
    if Path(output).suffix.lower() in TEXT_SUFFIXES and is_whole_model(source):
        _write_lost_prototxt(source, output)
        return "net"
    if holds_binary(source):
        _upgrade_weights(source, output)
        return "weights"
    require_place_for_text(output)
    text = read_prototxt(source)
    if is_solver(text):
        write_definition(output, parse_solver(text, str(source)))
        return "solver"
    definition = parse_definition(text, str(source))
    lost = [
        f"{source}:{definition.line(origin)}: layer {layer.name!r} is an unknown {layer.type!r}"
        for layer, origin in zip(definition.message.layer, definition.origins, strict=True)
        if layer.type.startswith("V0 ")
    ]
    if lost:
        raise UnsupportedError("\n".join(lost))
    write_definition(output, definition)
    return "net"


def _write_lost_prototxt(source: FilePath, output: FilePath) -> None:
    definition = definition_in(source)
    layers = definition.message.layer
    if doubts := [
        field.text
        if field.layer is None
        else f"layer {layers[field.layer].name!r} ({layers[field.layer].type}): {field.text}"
        for field in definition.unknown
    ]:
        raise UnsupportedError("\n  ".join([f"{source}: no prototxt can be written:", *doubts]))
    # The original may hold more: comments, and the layers of other phases.
    if Path(output).is_file() and read_prototxt(output) not in ("", definition.text):
        raise UsageError(
            f"{output}: the net in {source} would replace this file; check the order of the files, "
            "or choose a new name"
        )
    with replacing(output) as temporary:
        temporary.write_text(definition.text, encoding="utf-8")


def _require_place_for_pickle(output: FilePath) -> None:
    if Path(output).is_file() and Path(output).stat().st_size and not is_pickle(output):
        raise UsageError(
            f"{output}: a pickle would replace this file, which is of another kind; choose a new "
            "name, or remove it"
        )


def _upgrade_weights(source: FilePath, output: FilePath) -> None:
    before = read_weights(source)
    require_place_for_weights(output)
    suffix = Path(output).suffix.lower()
    # Caffe's tools tell HDF5 by the name.
    if suffix in ((".caffemodel",) if before.hdf5 else HDF5_SUFFIXES):
        raise UsageError(
            f"{output}: upgrading keeps the format of {source}; to change it, use `torchcaffe "
            "convert`"
        )
    blobs = ((layer.name, blob) for layer in before.layers for blob in layer.blobs.values())
    keep_trained(output, ((name, to_tensor(blob.data)) for name, blob in blobs))
    with replacing(output) as temporary:
        if not before.old_syntax:
            shutil.copyfile(source, temporary)  # a fork's fields stay as they are
            return
        try:
            net = schema.bvlc().NetParameter.FromString(Path(source).read_bytes())
            upgrade_net(net)
        except (DecodeError, DefinitionError) as error:
            raise FormatError(
                f"{source}: its layer settings are not BVLC Caffe's ({error}); rewrite it from its "
                "prototxt with `torchcaffe convert`"
            ) from None
        temporary.write_bytes(net.SerializePartialToString())
        del net
        if _contents(read_weights(temporary)) != _contents(before):
            raise mismatch(output, "its blobs changed")


def _contents(weights: StoredWeights) -> list[object]:
    return [
        (layer.name, blob.data.shape, hash(blob.data.tobytes()))
        for layer in weights.layers
        for blob in layer.blobs.values()
    ]
