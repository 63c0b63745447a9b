"""Inserts a Split after every top with several uses, as Caffe's util/insert_splits.cpp does."""

from collections import defaultdict

from .nodes import Node


def insert_splits(nodes: list[Node]) -> list[Node]:
    producers: dict[str, tuple[Node, int]] = {}
    readers: dict[tuple[Node, int], list[tuple[Node, int]]] = defaultdict(list)
    for node in nodes:
        for slot, name in enumerate(node.message.bottom):
            if name in producers:
                readers[producers[name]].append((node, slot))
        producers.update({name: (node, index) for index, name in enumerate(node.message.top)})

    result = []
    for node in nodes:
        result.append(node)
        weights = dict(enumerate(node.message.loss_weight))
        for index, name in enumerate(node.message.top):
            weight, uses = weights.get(index, 0), readers[node, index]
            first = int(weight != 0)  # a loss weight is a use too, and takes top 0
            if first + len(uses) < 2:
                continue
            split = type(node.message)(name=f"{name}_{node.name}_{index}_split", type="Split")
            split.bottom.append(name)
            split.top.extend(f"{split.name}_{k}" for k in range(first + len(uses)))
            for top, (reader, slot) in zip(split.top[first:], uses, strict=True):
                reader.message.bottom[slot] = top
            if weight:
                split.loss_weight.extend([weight, *[0] * len(uses)])
                node.message.ClearField("loss_weight")
            result.append(Node(split, None, inserted=True))
    return result
