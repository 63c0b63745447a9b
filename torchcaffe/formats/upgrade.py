"""Rewrites old nets and solvers in today's syntax, as in Caffe's util/upgrade_proto.cpp."""

from itertools import cycle

from ..core.shapes import show
from ..errors import DefinitionError
from . import schema
from .schema import Message, enum_name
from .upgrade_v0 import copy_field, upgrade_v0

# Other V1 types are their enum's words, capitalised and joined.
_V1_SPELLINGS = {
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "BNLL": "BNLL",
    "HDF5_DATA": "HDF5Data",
    "HDF5_OUTPUT": "HDF5Output",
    "IM2COL": "Im2col",
    "LRN": "LRN",
    "MVN": "MVN",
    "NONE": "",
    "RELU": "ReLU",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "TANH": "TanH",
}
_SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")
_V1_PARAM_FIELDS = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}
_V1_DATA_BLOCKS = {
    "Data": "data_param",
    "ImageData": "image_data_param",
    "WindowData": "window_data_param",
}


def upgrade_net(net: Message) -> list[int | None]:
    """Upgrade a NetParameter in place. Return the position that each layer had before."""
    if net.layer and net.layers:
        raise DefinitionError("the net mixes 'layer' and the older 'layers'; use one throughout")
    positions = range(len(net.layer) + len(net.layers))
    is_v0 = any(layer.HasField("layer") for layer in net.layers)
    v0_types = [layer.layer.type for layer in net.layers]
    kept = upgrade_v0(net) if is_v0 else positions
    for old, position in zip(net.layers, kept, strict=False):
        new = net.layer.add()
        _upgrade_v1(old, new)
        if is_v0 and not new.type:
            new.type = f"V0 {v0_types[position]}"  # to be listed with all else that is unsupported
    net.ClearField("layers")
    origins: list[int | None] = list(kept)
    if _upgrade_inputs(net):
        origins.insert(0, None)
    for layer in net.layer:
        if layer.type == "BatchNorm" and len(layer.param) == 3:
            for param in layer.param:
                param.lr_mult = param.decay_mult = 0
    return origins


def upgrade_solver(solver: Message) -> None:
    """Upgrade a SolverParameter in place, with the nets that it holds."""
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise DefinitionError("give either type or the older solver_type")
        solver.type = _SOLVER_TYPES[solver.solver_type]
        solver.ClearField("solver_type")
    held = [
        getattr(solver, name) for name in ("net_param", "train_net_param") if solver.HasField(name)
    ]
    for net in (*held, *solver.test_net_param):
        upgrade_net(net)


def _upgrade_v1(old: Message, new: Message) -> None:
    for field, value in old.ListFields():
        if field.name in _V1_PARAM_FIELDS:
            for index, item in enumerate(value):
                param = new.param[index] if index < len(new.param) else new.param.add()
                setattr(param, _V1_PARAM_FIELDS[field.name], item)
        elif field.name != "type":
            copy_field(new, field.name, value)
    kind = enum_name(old, "type")
    new.type = _V1_SPELLINGS.get(kind, kind.title().replace("_", ""))
    if kind not in schema.bvlc().V1LayerParameter.LayerType.DESCRIPTOR.values_by_name:
        new.type = getattr(schema.text().V1TypeNames(), kind, new.type)
        new.from_v1 = True
    if new.type in _V1_DATA_BLOCKS:
        block = getattr(new, _V1_DATA_BLOCKS[new.type])
        for name in ("scale", "mean_file", "crop_size", "mirror"):
            if block.HasField(name):
                setattr(new.transform_param, name, getattr(block, name))
                block.ClearField(name)


def _upgrade_inputs(net: Message) -> bool:
    """Turn top-level inputs into a first layer, and say whether there is one."""
    names, dims = list(net.input), list(net.input_dim)
    shapes = [list(shape.dim) for shape in net.input_shape]
    from_c3d = any(getattr(layer.convolution_param, "kernel_depth", 0) for layer in net.layer)
    axes = 5 if from_c3d and len(dims) == 5 * len(names) else 4
    shapes = shapes or [dims[at : at + axes] for at in range(0, len(dims) - axes + 1, axes)]
    if not (shapes or dims):
        # Caffe drops inputs without shapes. We keep those that a layer needs and ask for them.
        made = {top for layer in net.layer for top in layer.top if top not in layer.bottom}
        needed = {bottom for layer in net.layer for bottom in layer.bottom} - made
        names = [name for name in names if name in needed]
    elif len(shapes) < len(names):
        raise DefinitionError(
            f"{len(names)} inputs need one input_shape or four input_dim values each; "
            "for another number of axes, use input_shape"
        )
    for field in ("input", "input_dim", "input_shape"):
        net.ClearField(field)
    if shapes:
        shapes, names = _without_repeats(net, shapes, names)
    if not names:
        return False
    layer = type(net)().layer.add(name="input", type="Input", top=names)
    for shape in shapes[: len(names)]:
        layer.input_param.shape.add(dim=shape)
    net.layer.insert(0, layer)
    return True


def _without_repeats(
    net: Message, shapes: list[list[int]], names: list[str]
) -> tuple[list[list[int]], list[str]]:
    """Leave out the inputs that an Input layer declares again, which Caffe would abort on."""
    declared, repeated = dict(zip(names, shapes, strict=False)), set()
    for layer in net.layer:
        if layer.type != "Input" or layer.include or layer.exclude:
            continue
        own = layer.input_param.shape
        if not own and all(top in declared for top in layer.top):
            own.extend(type(net)().input_shape.add(dim=declared[top]) for top in layer.top)
        for top, shape in zip(layer.top, cycle(own)):
            if top in declared and declared[top] != list(shape.dim):
                raise DefinitionError(
                    f"input {top!r} has shape {show(declared[top])}, but {show(shape.dim)} in "
                    f"layer {layer.name!r}; remove one of the two"
                )
            repeated.add(top)
    kept = [index for index, name in enumerate(names) if name not in repeated]
    return [shapes[index] for index in kept], [names[index] for index in kept]
