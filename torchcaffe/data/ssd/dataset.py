"""An AnnotatedData layer as a torch Dataset."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ...core.options import listed
from ...errors import DefinitionError, ShapeError, UnsupportedError, UsageError
from ...formats import Definition, read_definition
from ...formats.files import FilePath
from ...formats.schema import Message, enum_name, to_text
from ...layers.forks.choices import CLUES, FORK_OPTIONS
from ..databases import open_database
from ..datasets import RecordDataset
from ..datum import named, record_name
from ..feed import refuse_fork_transforms
from ..store import Record
from .augmentation import AUGMENTATION_FIELDS, Augmentation
from .boxes import truth_rows
from .layer import AnnotatedData

_PHASES = ("train", "test")


class AnnotatedDataset(RecordDataset[tuple[Tensor, Tensor]]):
    """The records of a prototxt's AnnotatedData layer, augmented as that layer says.

    An item is a float32 image of channels x height x width, as the net takes it, and its boxes,
    with a row of (class, instance, xmin, ymin, xmax, ymax, difficult) for each. Give `collate` to
    the DataLoader. `source` replaces the layer's database, and `batch_size` is the layer's.
    Random draws follow torch's seed.
    """

    def __init__(
        self,
        prototxt: FilePath | Definition,
        *,
        phase: Literal["train", "test"] = "train",
        source: FilePath | None = None,
        fork_options: Sequence[str] = (),
    ) -> None:
        definition = prototxt if isinstance(prototxt, Definition) else read_definition(prototxt)
        spec = _find_layer(_as_in_its_fork(definition, listed(fork_options)), phase)
        settings = spec.data_param
        backend = enum_name(settings, "backend") if source is None else None
        super().__init__(open_database(settings.source if source is None else source, backend))
        self.batch_size: int = settings.batch_size
        spec.annotated_data_param.anno_type = "BBOX"
        first = next(self._database.endless_records())
        try:
            refuse_fork_transforms(spec, AUGMENTATION_FIELDS)
            with named(record_name(self._database, first)):
                self._augmentation = Augmentation(spec, phase == "train", first[1])
        except DefinitionError as error:
            raise type(error)(f"{definition.source}: layer {spec.name!r}: {error}") from None

    def _item(self, record: Record) -> tuple[Tensor, Tensor]:
        # A DataLoader seeds torch anew in each worker and each pass.
        rng = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))
        name, transformer = record_name(self._database, record), self._augmentation.transformer
        with named(name):
            sample = self._augmentation(record[1], rng)
        cuts = transformer.draw([sample.image], lambda _: name, rng)
        with named(name):
            boxes = self._augmentation.final_boxes(sample, cuts, 0)
        return torch.from_numpy(transformer.on_host([sample.image], cuts)[0]), torch.from_numpy(
            boxes
        )

    @staticmethod
    def collate(items: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """The layer's two tops: the images, and the truth as (1, 1, G, 8)."""
        images, boxes = zip(*items, strict=True)
        if len({image.shape for image in images}) > 1:
            raise ShapeError(
                "this batch's images differ in shape; give the layer a resize_param and "
                "force_color, or use batch_size 1"
            )
        truth = truth_rows([rows.numpy(force=True) for rows in boxes])
        return torch.utils.data.default_collate(list(images)), torch.from_numpy(truth)


def _as_in_its_fork(definition: Definition, options: Sequence[str]) -> Definition:
    """With what the options and the rest of the net say, as for a net without weights."""
    net = to_text(definition.message)
    for name in options:
        if name not in FORK_OPTIONS:
            raise UsageError(f"there is no fork option {name!r}")
        if edit := FORK_OPTIONS[name].edit:
            for layer in net.layer:
                edit(layer)
    for types, clue in CLUES:
        if any(layer.type in types for layer in net.layer):
            clue(net, {})
    return replace(definition, message=net)


def _find_layer(definition: Definition, phase: str) -> Message:
    if phase not in _PHASES:
        raise UsageError(f"phase must be 'train' or 'test', not {phase!r}")
    found = [
        (layer, origin)
        for layer, origin in zip(definition.message.layer, definition.origins, strict=True)
        if layer.type == AnnotatedData.__name__ and _may_be_in(layer, _PHASES.index(phase))
    ]
    if len(found) != 1:
        raise DefinitionError(
            f"{definition.source}: it has {len(found)} AnnotatedData layers in phase {phase!r}; "
            "give a prototxt and a phase with one"
        )
    ((layer, origin),) = found
    for field in definition.unknown:
        if field.layer == origin:
            raise UnsupportedError(f"{definition.source}:{field.line}: {field.text}")
    return layer


def _may_be_in(layer: Message, phase: int) -> bool:
    """At some level and stage."""
    if layer.include:
        return any(not rule.HasField("phase") or rule.phase == phase for rule in layer.include)
    return not any(
        [field.name for field, _ in rule.ListFields()] == ["phase"] and rule.phase == phase
        for rule in layer.exclude
    )
