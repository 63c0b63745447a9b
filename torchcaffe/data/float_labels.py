"""PoseNet's labels: a Datum's `float_data`, beside the pixels in its `data`. BVLC ignores them."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from ..errors import FormatError
from ..formats.schema import Message
from ..layers.forks.choices import fork_option
from .datum import parse_datum
from .store import Record

_RECORDS_THAT_TELL = 200


@fork_option("posenet_labels", "Data's label is its records' float_data", ["bvlc_labels"])
def _as_in_posenet(layer: Message) -> None:
    if layer.HasField("data_param"):
        layer.data_param.float_labels = True


@fork_option("bvlc_labels", "Data's label is its records' label, even beside float_data")
def _as_in_bvlc(layer: Message) -> None:
    if layer.HasField("data_param"):
        layer.data_param.float_labels = False


def has_no_classes(records: Iterable[Record]) -> bool:
    """Whether the first records are all labelled 0, which `array_to_datum` used to write."""
    with suppress(FormatError):  # a bad record is reported when its turn comes
        for _, value in islice(records, _RECORDS_THAT_TELL):
            if parse_datum(value).label:
                return False
    return True


def float_label(datum: Message, length: int, is_chosen: bool) -> list[float]:
    """Unless the user has chosen these labels, a class beside them leaves the meaning open."""
    if datum.label and not is_chosen:
        raise FormatError(
            "it has both a label and float_data, where the first records have only float_data; "
            "choose with the fork option 'posenet_labels' or 'bvlc_labels'"
        )
    if not length or len(datum.float_data) != length or not datum.data:
        raise FormatError(
            f"it has {len(datum.float_data)} values in float_data; as PoseNet's labels, each "
            "record needs equally many, beside the pixels in its data"
        )
    return list(datum.float_data)
