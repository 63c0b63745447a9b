"""`torchcaffe time`."""

import argparse

from ..core.devices import time_when_idle
from ..log import logger
from ..net import Net
from . import caffe_flags
from .glog import caffe_log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    caffe_flags.add_caffe_flags(parser, "model", "weights gpu iterations phase level stage")
    caffe_flags.add_net_flags(parser)


def run(args: argparse.Namespace) -> int:
    with caffe_log(args):
        net = caffe_flags.open_net(args, args.phase or "train")
        logger.info("Performing Forward")
        net.forward()
        logger.info("Initial loss: %g", float(net.loss))
        logger.info("Performing Backward")
        net.backward()
        logger.info("*** Benchmark begins ***")
        _benchmark(net, args.iterations)
        logger.info("*** Benchmark ends ***")
    return 0


class _LayerTimes:
    """Milliseconds in each layer, in one direction."""

    def __init__(self, net: Net) -> None:
        self._device, self._start = net.device, 0.0
        self.totals = [0.0] * len(net.layers)

    def now(self) -> float:
        return time_when_idle(self._device) * 1000

    def start(self, index: int) -> None:
        self._start = self.now()

    def stop(self, index: int) -> None:
        self.totals[index] += self.now() - self._start


def _benchmark(net: Net, iterations: int) -> None:
    forward, backward = _LayerTimes(net), _LayerTimes(net)
    net.before_forward(forward.start)
    net.after_forward(forward.stop)
    net.before_backward(backward.start)
    net.after_backward(backward.stop)
    logger.info("Testing for %d iterations.", iterations)
    total = 0.0
    for iteration in range(1, iterations + 1):
        start = forward.now()
        net.forward_backward()
        lapse = forward.now() - start
        total += lapse
        logger.info("Iteration: %d forward-backward time: %g ms.", iteration, lapse)
    logger.info("Average time per layer: ")
    for index, layer in enumerate(net.layers):
        logger.info("%10s\tforward: %g ms.", layer.name, forward.totals[index] / iterations)
        logger.info("%10s\tbackward: %g ms.", layer.name, backward.totals[index] / iterations)
    logger.info("Average Forward pass: %g ms.", sum(forward.totals) / iterations)
    logger.info("Average Backward pass: %g ms.", sum(backward.totals) / iterations)
    logger.info("Average Forward-Backward: %g ms.", total / iterations)
    logger.info("Total Time: %g ms.", total)
