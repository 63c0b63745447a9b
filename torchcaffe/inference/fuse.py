"""Fuses a product with the residual sum and the activation that follow it."""

from ..layers.activations import ReLU
from ..layers.eltwise import Eltwise
from ..layers.forks.activations import ReLU6
from .kernels import ShapeRule
from .product import Product
from .program import Op, Program


def fuse_products(program: Program) -> None:
    readers, fused = program.sole_readers(), list[Op]()
    made_at = {value: i for i, op in enumerate(program.ops) for value in op.outputs}
    for position, op in enumerate(program.ops):
        if not isinstance(product := op.kernel, Product):
            continue
        reader = readers.get(op.outputs[0])
        if reader and product.is_planar and _is_sum(reader):
            (other,) = (value for value in reader.inputs if value != op.outputs[0])
            if made_at.get(other, -1) < position:  # else the other term's product takes the sum
                product.residual = ShapeRule(reader.source)
                op.inputs, op.outputs = [*op.inputs, other], reader.outputs
                made_at[op.outputs[0]] = position
                fused.append(reader)
                reader = readers.get(op.outputs[0])
        if reader and (activation := _activation(reader, after_sum=bool(product.residual))):
            product.activation, op.outputs = activation, reader.outputs
            made_at[op.outputs[0]] = position
            fused.append(reader)
    program.remove(fused)


def _is_sum(op: Op) -> bool:
    layer = op.layer
    return type(layer) is Eltwise and layer.operation == "SUM" and layer.coeff == (1, 1)


def _activation(op: Op, after_sum: bool) -> ReLU | ReLU6 | None:
    """The layer, if oneDNN can end on it. After a sum, it takes only a plain ReLU."""
    layer = op.layer
    if type(layer) is ReLU and not (after_sum and layer.negative_slope):
        return layer
    return layer if type(layer) is ReLU6 and not (after_sum or layer.negative_slope) else None
