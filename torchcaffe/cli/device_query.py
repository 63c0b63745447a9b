"""`torchcaffe device_query`."""

import argparse

import torch

from ..errors import UsageError
from ..log import logger
from . import caffe_flags
from .glog import caffe_log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    caffe_flags.add_caffe_flags(parser, "", "gpu")


def run(args: argparse.Namespace) -> int:
    with caffe_log(args):
        logger.info("Querying GPUs %s", args.gpu or "all")
        if not torch.cuda.is_available():
            absence = f"torch {torch.__version__} finds no CUDA GPU, so everything runs on the CPU"
            if args.gpu not in (None, "", "all"):
                raise UsageError(f"there is no GPU {args.gpu}: {absence}")
            logger.info("%s", absence)
            return 0
        for device in caffe_flags.chosen_devices(args.gpu or "all"):
            facts = torch.cuda.get_device_properties(device)
            for label, value in {
                "Device id": device.index,
                "Major revision number": facts.major,
                "Minor revision number": facts.minor,
                "Name": facts.name,
                "Total global memory": facts.total_memory,
                "Number of multiprocessors": facts.multi_processor_count,
            }.items():
                logger.info("%-31s%s", f"{label}:", value)
    return 0
