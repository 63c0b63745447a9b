"""`torchcaffe test`."""

import argparse

from ..errors import UsageError
from ..layers.forks.detection.ssd.results import writing_results
from ..log import logger
from ..net import Net
from ..solvers.detection import AP_VERSIONS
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
    summary = "how DetectionEvaluate's rows are scored (default: 11point)"
    caffe_flags.add_flag(parser, "ap_version", choices=AP_VERSIONS, default="11point", help=summary)


def run(args: argparse.Namespace) -> int:
    if not args.weights:
        raise UsageError("-weights is empty; give the caffemodel to score")
    with caffe_log(args), writing_results():
        net = caffe_flags.open_net(args, "test", args.strict)
        caffe_flags.warn_of_inputs(net, args.model)
        logger.info("Running for %d iterations.", args.iterations)
        detections = _detection_outputs(net)
        means = MeanOutputs(net, detections)
        for batch in range(args.iterations):
            means.run_batch()
            plain = {name: x for name, x in current_outputs(net).items() if name not in detections}
            if not plain:
                logger.info("Batch %d", batch)
            for score in scores(net, plain):
                logger.info("Batch %d, %s = %g", batch, score.name, score.value)
        logger.info("Loss: %g", means.loss)
        for score in scores(net, means.outputs):
            logger.info("%s", score)
        for number, (name, found) in enumerate(means.precisions(args.ap_version).items()):
            logger.info("Average precision by -ap_version %s:", args.ap_version)
            found.log(per_class=True)
            logger.info("    Test net output #%d: %s = %g", number, name, found.mean)
    return 0


def _detection_outputs(net: Net) -> list[str]:
    """There is no solver to give an eval_type, and a mean of such rows would say nothing."""
    nodes = (node for node in net.graph.nodes if node.type == "DetectionEvaluate")
    return [top.name for node in nodes for top in node.tops if top.name in net.outputs]
