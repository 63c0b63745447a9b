"""`torchcaffe extract_features`."""

import argparse
from contextlib import ExitStack
from pathlib import Path

from ..core.blob import to_array
from ..core.shapes import legacy_shape
from ..data.databases import BACKENDS, new_database
from ..data.datum import pixel_datum
from ..errors import UsageError, quoted
from ..log import logger
from ..net import Net
from . import caffe_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", help="the caffemodel")
    parser.add_argument("model", help="a prototxt with a data layer")
    parser.add_argument("blobs", help="the blobs to store, with commas")
    parser.add_argument("databases", help="a folder to make for each blob, with commas")
    parser.add_argument("batches", type=int, help="how many batches to run")
    parser.add_argument("backend", type=str.lower, choices=BACKENDS)
    parser.add_argument("mode", nargs="?", type=str.upper, choices=["CPU", "GPU"], default="CPU")
    parser.add_argument("device_id", nargs="?", default="0")
    caffe_flags.add_net_flags(parser)


def run(args: argparse.Namespace) -> int:
    names, folders = args.blobs.split(","), args.databases.split(",")
    if not len(names) == len(folders) == len({Path(folder).resolve() for folder in folders}):
        raise UsageError(f"give {len(names)} different databases, one for each blob")
    if args.batches < 1:
        raise UsageError("the number of batches must be 1 or more")
    device = caffe_flags.chosen_devices(args.device_id if args.mode == "GPU" else None)[0]
    caffe_flags.log_device(device)
    net = Net(args.model, args.weights, strict=True, device=device, **caffe_flags.net_flags(args))
    if net.inputs:
        raise UsageError(
            f"{args.model}: no data layer fills {quoted(net.inputs)}, so the features would be "
            "those of zeros; add one, or use `torchcaffe predict`"
        )
    blobs, counts = [net.blob_by_name(name) for name in names], [0] * len(names)
    with ExitStack() as stack:
        puts = [stack.enter_context(new_database(folder, args.backend)) for folder in folders]
        for _ in range(args.batches):
            net.forward()
            for index, blob in enumerate(blobs):
                for row in to_array(blob.data).reshape(legacy_shape(blob.shape)):
                    puts[index](b"%010d" % counts[index], pixel_datum(row))
                    counts[index] += 1
    for name, count in zip(names, counts, strict=True):
        logger.info("Extracted features of %d query images for feature blob %s", count, name)
    return 0
