"""`torchcaffe test`."""

import argparse

from ..errors import UsageError
from ..log import logger
from ..solvers.scores import MeanOutputs, current_outputs, scores
from . import caffe_flags
from .glog import caffe_log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    caffe_flags.add_caffe_flags(parser, "model weights", "gpu iterations level stage")
    caffe_flags.add_net_flags(parser)
    parser.add_argument(
        "--strict",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="refuse a layer that the weights leave out, rather than score its fillers",
    )


def run(args: argparse.Namespace) -> int:
    if not args.weights:
        raise UsageError("-weights is empty; give the caffemodel to score")
    with caffe_log(args):
        net = caffe_flags.open_net(args, "test", args.strict)
        caffe_flags.warn_of_inputs(net, args.model)
        logger.info("Running for %d iterations.", args.iterations)
        means = MeanOutputs(net)
        for batch in range(args.iterations):
            means.run_batch()
            for score in scores(net, current_outputs(net)):
                logger.info("Batch %d, %s = %g", batch, score.name, score.value)
        logger.info("Loss: %g", means.loss)
        for score in scores(net, means.outputs):
            logger.info("%s", score)
    return 0
