"""AnnotatedData."""

from collections.abc import Sequence

import numpy as np

from ...errors import DefinitionError
from ...formats.schema import Message, given
from ...layers.forks.choices import fork_option
from ...log import logger
from ..datum import named, record_name
from ..feed import Reader
from ..item_feed import ItemFeed
from ..record_layers import database_of
from ..store import Record
from ..upload import Top
from .augmentation import AUGMENTATION_FIELDS, Augmentation, Sample
from .boxes import COLUMNS, truth_rows

_FOR_ENCODED = ("distort_param", "noise_param")


@fork_option(
    "faceboxes_data",
    "AnnotatedData samples square windows and drops boxes up to 16 pixels, as in FaceBoxes",
)
def _as_in_faceboxes(layer: Message) -> None:
    if layer.type == AnnotatedData.__name__:
        layer.annotated_data_param.faceboxes = True


class AnnotatedData(ItemFeed[Record, Sample]):
    """Augmented images of a database, with their boxes as (1, 1, G, 8), or else their classes."""

    top_count = (1, 2)
    fork_transform_fields = AUGMENTATION_FIELDS

    def __init__(self, spec: Message, reader: Reader) -> None:
        super().__init__(spec, reader, spec.data_param.batch_size)
        self._database = database_of(spec, reader)
        first = self.start(self._database.endless_records())
        with named(self.name(first)):
            self._augmentation = augmentation = Augmentation(spec, self.training, first[1])
            sample, is_encoded = augmentation.read(first[1])
            image = augmentation.retouching(sample.image, is_encoded, self.order_rng)
            shape = augmentation.transformer.output_shape(image.shape)
        resizing = augmentation.retouching.resizing
        if resizing and resizing.covers and self.batch_size > 1:
            raise DefinitionError("FIT_SMALL_SIZE gives images of many sizes; use batch_size 1")
        for field in () if is_encoded else given(spec.transform_param, *_FOR_ENCODED):
            logger.warning("As in the SSD fork, %s leaves unencoded records as they are", field)
        reader.inputs.append(augmentation.transformer.mean_file)
        boxes, classes = (1, 1, max(1, len(sample.boxes)), 1 + COLUMNS), (self.batch_size, 1, 1, 1)
        labels = boxes if augmentation.has_boxes else classes
        self.shapes = [(self.batch_size, *shape), labels][: len(spec.top)]

    def name(self, item: Record) -> str:
        return record_name(self._database, item)

    def read(self, item: Record, seed: int) -> Sample:
        with named(self.name(item)):
            return self._augmentation(item[1], np.random.default_rng(seed))

    def collate(self, items: Sequence[Record], samples: Sequence[Sample]) -> Sequence[Top]:
        augmentation, images = self._augmentation, [sample.image for sample in samples]
        batch, cuts = self.transformed(augmentation.transformer, items, images)
        if not augmentation.has_boxes:
            return batch, np.array([s.label for s in samples], np.float32).reshape(-1, 1, 1, 1)
        boxes = []
        for index, (item, sample) in enumerate(zip(items, samples, strict=True)):
            with named(self.name(item)):
                boxes.append(augmentation.final_boxes(sample, cuts, index))
        return batch, truth_rows(boxes)
