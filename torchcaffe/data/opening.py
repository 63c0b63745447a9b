"""Chooses the layers that touch files. Only a Net has them; the module has stand-ins."""

from collections.abc import Callable, Collection

from ..errors import UsageError, quoted
from ..formats.schema import Message
from ..layers import Layer, find_layer_type
from ..layers.forks.flow.writer import FLOWriter
from ..layers.forks.segmentation.deeplab import MatWriteStandIn
from ..layers.stock.sources import HDF5OutputStandIn
from .feed import Reader
from .flo_output import FLOOutput
from .hdf5_layers import HDF5Data
from .hdf5_output import HDF5Output
from .mat_output import MatWrite
from .memory_layer import MemoryData
from .pixel_labels import ImageLabelmapData, ImageSegData, WindowSegData
from .record_layers import Data, ImageData
from .ssd.layer import AnnotatedData
from .video.choosing import open_video_data
from .video.segments import SequenceData
from .window_layer import WindowData

FEEDS: dict[str, Callable[[Message, Reader], Layer]] = {
    kind.__name__: kind
    for kind in (
        AnnotatedData,
        Data,
        HDF5Data,
        ImageData,
        ImageLabelmapData,
        ImageSegData,
        MemoryData,
        WindowData,
        WindowSegData,
    )
} | {"SequenceData": SequenceData, "VideoData": open_video_data}


def open_layer(spec: Message, reader: Reader, replaced: Collection[str]) -> Layer | None:
    """The layer, if it is of such a type, and its tops are not `replaced` by inputs."""
    registered = find_layer_type(spec.type)
    if registered is HDF5OutputStandIn:
        return HDF5Output(spec, reader.inputs)
    if registered is MatWriteStandIn:
        return MatWrite(spec, reader.inputs)
    if registered is FLOWriter:
        return FLOOutput(spec)
    if registered or spec.type not in FEEDS or spec.bottom:
        return None
    missing = [top for top in spec.top if top not in replaced]
    if len(missing) == len(spec.top):
        return FEEDS[spec.type](spec, reader)
    if missing:
        raise UsageError(f"input_shapes replaces a data layer whole; also give {quoted(missing)}")
    return None
