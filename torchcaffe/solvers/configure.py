"""Makes an optimizer and its scheduler from a solver file and a net's multipliers."""

from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor, nn

from ..errors import DefinitionError, did_you_mean, quoted
from ..formats.schema import optional
from ..module.model import CaffeModule, selection_of
from .batch import Group
from .optimizers import OPTIMIZERS, CaffeOptimizer
from .schedule import LRPolicy
from .settings import SolverFile, SolverLike

Multiplied = Iterable[tuple[Tensor, float, float]]  # with its lr_mult and decay_mult


def from_solver(solver: SolverLike, model: nn.Module) -> tuple[CaffeOptimizer, LRPolicy]:
    """The optimizer and scheduler that a solver file describes. Its nets are not read."""
    file = SolverFile(solver)
    optimizer = make_optimizer(file, _multiplied(model))
    return optimizer, make_scheduler(file, optimizer)


def param_groups(model: nn.Module, lr: float, weight_decay: float = 0.0) -> list[Group]:
    """Groups for any optimizer, with the prototxt's multipliers applied to those two values.

    Parameters outside a loaded Caffe model, such as a new head, have multipliers of 1.
    """
    return _groups(_multiplied(model), lr, weight_decay)


def make_optimizer(file: SolverFile, params: Multiplied) -> CaffeOptimizer:
    param = file.param
    with file.named_in_errors():
        if param.type not in OPTIMIZERS:
            hint = did_you_mean(param.type, OPTIMIZERS)
            raise DefinitionError(f"type is {param.type!r}{hint}, not one of {quoted(OPTIMIZERS)}")
        kind, fields = OPTIMIZERS[param.type]
        if param.momentum and "momentum" not in fields:
            raise DefinitionError(f"{param.type} takes no momentum; remove it")
        common = ("weight_decay", "regularization_type", "clip_gradients", "iter_size")
        settings = {name: getattr(param, name) for name in (*fields, *common)}
        return kind(_groups(params, param.base_lr, param.weight_decay), param.base_lr, **settings)


def make_scheduler(file: SolverFile, optimizer: CaffeOptimizer) -> LRPolicy:
    fields = ("lr_policy", "gamma", "power", "stepsize", "stepvalue", "max_iter")
    forks = ("plateau_winsize", "stagelr", "stageiter")
    with file.named_in_errors():
        settings = {name: getattr(file.param, name) for name in fields + forks}
        return LRPolicy(optimizer, **settings, min_lr=optional(file.param, "min_lr"))


def _groups(params: Multiplied, lr: float, weight_decay: float) -> list[Group]:
    members: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
    for tensor, lr_mult, decay_mult in params:
        members[lr_mult, decay_mult].append(tensor)
    return [
        {
            "params": tensors,
            "lr": lr * lr_mult,
            "weight_decay": weight_decay * decay_mult,
            "lr_mult": lr_mult,
            "decay_mult": decay_mult,
        }
        for (lr_mult, decay_mult), tensors in (members or {(1.0, 1.0): []}).items()
    ]


def _multiplied(model: nn.Module) -> Multiplied:
    stated: dict[Tensor, tuple[float, float]] = {}
    for module in model.modules():
        if isinstance(module, CaffeModule):
            graph, keys = selection_of(module).resolve()
            for node in filter(keys.__contains__, graph.nodes):
                for param, spec in zip(node.params, node.param_specs, strict=True):
                    # The user may have replaced the layer.
                    tensor = getattr(getattr(module, keys[node]), spec.name, None)
                    if tensor is not None:
                        stated[tensor] = (param.lr_mult, param.decay_mult)
    return [(tensor, *stated.get(tensor, (1.0, 1.0))) for tensor in model.parameters()]
