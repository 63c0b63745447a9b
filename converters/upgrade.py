"""Rewrites old nets, weights and solvers in today's syntax."""

import shutil
from pathlib import Path

from google.protobuf.message import DecodeError

from torchcaffe.core.blob import to_tensor
from torchcaffe.errors import DefinitionError, FormatError, UnsupportedError, UsageError
from torchcaffe.formats import StoredWeights, read_weights, schema, write_definition
from torchcaffe.formats.files import FilePath, read_prototxt, refuse_overwriting, replacing
from torchcaffe.formats.prototxt import is_solver, parse_definition, parse_solver
from torchcaffe.formats.upgrade import upgrade_net

from .check import mismatch
from .destinations import (
    HDF5_SUFFIXES,
    holds_binary,
    keep_trained,
    require_place_for_text,
    require_place_for_weights,
)


def upgrade(source: FilePath, output: FilePath) -> str:
    """Upgrade a file, whose content says what it is. Return "net", "weights" or "solver"."""
    refuse_overwriting(output, [source])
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
