"""Training: Caffe's solver, and its update rules and rate policies as torch's own kinds."""

from .configure import from_solver, param_groups
from .optimizers import SGD, AdaDelta, AdaGrad, Adam, CaffeOptimizer, Nesterov, RMSProp
from .schedule import LRPolicy
from .solver import Solver

__all__ = [
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "Adam",
    "CaffeOptimizer",
    "LRPolicy",
    "Nesterov",
    "RMSProp",
    "Solver",
    "from_solver",
    "param_groups",
]
