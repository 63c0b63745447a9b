"""What pycaffe's compiled module holds. Scripts import from it by this name."""

from torchcaffe.core.fixed import FixedList
from torchcaffe.core.numpy_blob import NumpyBlob as Blob
from torchcaffe.formats import schema
from torchcaffe.layers.stock.user_layer import BlobVec
from torchcaffe.layers.stock.user_layer import UserLayer as Layer

from ._mode import (
    Timer,
    has_nccl,
    init_log,
    layer_type_list,
    log,
    set_device,
    set_mode_cpu,
    set_mode_gpu,
    set_multiprocess,
    set_phase_test,
    set_phase_train,
    set_random_seed,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)
from ._net import Net
from ._solver import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    Solver,
    get_solver,
)

__version__ = "1.0.0"  # of the interface; scripts test it

BoolVec = DtypeVec = IntVec = RawBlobVec = StringVec = list
LayerVec = NetVec = FixedList

__all__ = [
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "Blob",
    "BlobVec",
    "Layer",
    "NesterovSolver",
    "Net",
    "RMSPropSolver",
    "SGDSolver",
    "Solver",
    "Timer",
    "get_solver",
    "has_nccl",
    "init_log",
    "layer_type_list",
    "log",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_multiprocess",
    "set_phase_test",
    "set_phase_train",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
]


def __getattr__(name: str) -> type:
    """The types of `solver.param` and of a layer's argument. Registering a layer remakes them."""
    if name in ("LayerParameter", "SolverParameter"):
        return getattr(schema.text(), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
