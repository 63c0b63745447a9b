"""Tells the layers named VideoData apart, by the fields that only one fork has."""

from ...errors import DefinitionError, quoted
from ...formats.schema import Message, given
from ..feed import Feed, Reader
from .c3d import C3DData
from .segments import ECO_FIELDS, ECOSegmentData, SegmentData
from .transform import TSN_FIELDS

_SEGMENT_FIELDS = ("num_segments", "modality", "name_pattern", "encoded", "grayscale", *ECO_FIELDS)
_C3D_FIELDS = (
    *("use_image", "show_data", "use_temporal_jitter", "sampling_rate", "max_sampling_rate"),
    *("use_sampling_rate_jitter", "use_multiple_label", "num_of_labels"),
)


def open_video_data(spec: Message, reader: Reader) -> Feed:
    """The fork's layer that has those fields."""
    settings = spec.video_data_param
    c3ds = given(spec, "image_data_param") + given(settings, *_C3D_FIELDS)
    segments = given(settings, *_SEGMENT_FIELDS) + given(spec.transform_param, *TSN_FIELDS)
    if segments and (others := c3ds + given(settings, "root_folder", "is_color")):
        raise DefinitionError(f"it mixes yjxiong's {quoted(segments)} with C3D's {quoted(others)}")
    if c3ds:
        return C3DData(spec, reader)
    if segments:
        return (ECOSegmentData if given(settings, *ECO_FIELDS) else SegmentData)(spec, reader)
    raise DefinitionError(
        "forks differ in this layer; give modality for yjxiong's, or use_image for C3D's. For "
        "another's, give its tops as input_shapes"
    )
