"""Caffe's need-backward rules, from Net::Init. They are not `requires_grad`."""

from dataclasses import dataclass

from .nodes import Graph, GraphBlob, Node


@dataclass
class BackwardPlan:
    runs: bool
    bottoms: list[bool]  # propagate_down
    params: list[bool]


def plan_backward(graph: Graph) -> dict[Node, BackwardPlan]:
    plans = _from_parameters(graph)
    _toward_losses(graph, plans)
    if graph.definition.message.force_backward:
        for node, plan in plans.items():
            plan.runs = True
            plan.params = [True] * len(plan.params)
            plan.bottoms = [
                flag or index not in node.layer.unforced_bottoms
                for index, flag in enumerate(plan.bottoms)
            ]
    return plans


def _from_parameters(graph: Graph) -> dict[Node, BackwardPlan]:
    """Whatever follows a learned parameter needs backward."""
    plans = {}
    needing: set[GraphBlob] = set()
    for node in graph.nodes:
        bottoms = [bottom in needing for bottom in node.bottoms]
        params = [node.own_lr_mult(index) != 0 for index in range(len(node.params))]
        runs = any(bottoms) or any(params)
        plans[node] = BackwardPlan(runs, list(node.message.propagate_down) or bottoms, params)
        if runs:
            needing.update(node.tops)
    return plans


def _toward_losses(graph: Graph, plans: dict[Node, BackwardPlan]) -> None:
    """Switch off the layers that reach no loss, or whose readers refuse all their tops."""
    under_loss: set[GraphBlob] = set()
    refused: set[GraphBlob] = set()
    for node in reversed(graph.nodes):
        plan = plans[node]
        reaches_loss = any(node.loss_weights) or not under_loss.isdisjoint(node.tops)
        if not reaches_loss or (plan.runs and refused.issuperset(node.tops)):
            plan.runs = False
            plan.bottoms = [False] * len(plan.bottoms)
        if reaches_loss:
            under_loss.update(node.bottoms)
        refused.update(b for b, flag in zip(node.bottoms, plan.bottoms, strict=True) if not flag)
