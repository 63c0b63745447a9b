"""The device that a solver trains on."""

from ..core.devices import Device, gpu_or_cpu
from ..errors import DefinitionError, warn
from ..formats.schema import enum_name
from .ranks import local_rank, under_torchrun
from .settings import SolverFile


def choose_device(file: SolverFile, given: Device | None) -> Device:
    """Like Caffe's command, take a GPU only where `solver_mode` is written out."""
    param = file.param
    if given is not None:
        return f"cuda:{local_rank()}" if str(given) == "cuda" and under_torchrun() else given
    if param.HasField("solver_mode") and enum_name(param, "solver_mode") == "GPU":
        return gpu_or_cpu(_gpu_number(file), file.source)
    return "cpu"


def _gpu_number(file: SolverFile) -> int:
    """In yjxiong's fork, `device_id` lists a GPU for each process that mpirun starts."""
    listed: list[int] = list(file.param.device_id) or [0]
    if len(listed) == 1:
        return local_rank() if under_torchrun() else listed[0]
    if local_rank() >= len(listed):
        raise DefinitionError(
            f"{file.source}: device_id must list a GPU for each process on the machine"
        )
    if not under_torchrun():
        warn(
            f"{file.source}: device_id lists {len(listed)} GPUs, but one process trains on one, "
            f"with 1/{len(listed)} of their batch; to use all, run `torchcaffe train -gpu "
            f"{','.join(map(str, listed))}`"
        )
    return listed[local_rank()]
