"""Says in words what a model takes and gives."""

import warnings
from collections.abc import Sequence

from torchcaffe.core.shapes import show
from torchcaffe.errors import CaffeError, CaffeWarning, quoted
from torchcaffe.module.stock import StockModule
from torchcaffe.preprocessing import transform
from torchcaffe.preprocessing.module import Settings


def convention_of(plain: StockModule) -> list[str]:
    """Paragraphs for a docstring."""
    shapes = [f"{name!r} of shape {show(shape)}" for name, shape in plain.input_shapes.items()]
    names = plain.output_names
    gives = quoted(names) if len(names) == 1 else f"a dict of {quoted(names)}"
    summary = f"The prototxt gives it {' and '.join(shapes) or 'no input'}. It returns {gives}."
    return [summary, *_pictures(plain)]


def _pictures(plain: StockModule) -> list[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CaffeWarning)
            prepare = transform(plain)
    except (CaffeError, OSError):  # it takes none, or its mean file is lost
        prepare = None
    channels = [shape[1] for shape in plain.input_shapes.values() if len(shape) == 4]
    if not {1, 3}.intersection(channels):
        return []
    order = prepare.settings.channel_order.upper() if prepare else "BGR"
    colours = order if 3 in channels else "grey"
    if prepare is None or not _is_told(prepare.settings):
        usual = " (104, 117, 123 for ImageNet)" if 3 in channels else ""
        return [
            f"No file at hand tells how pictures were prepared. Most Caffe models take {colours} "
            f"from 0 to 255, less the mean of their training set{usual}, and some are then scaled."
        ]
    mean, scale = prepare.mean.mean((1, 2)).tolist(), prepare.scale.flatten().tolist()
    kind = "a mean image, which averages" if prepare.mean[0].numel() > 1 else "the mean"
    less = f", less {kind} {_listed(mean)}" if any(mean) else ""
    times = f", times {_listed(scale)}" if set(scale) != {1} else ""
    return [f"Pictures are {colours} from 0 to 255{less}{times}."]


def _is_told(settings: Settings) -> bool:
    """The mean is in the data layer, or in a file that was found."""
    return bool(settings.origin) and (settings.mean_file is not None or not settings.mean_origin)


def _listed(numbers: Sequence[float]) -> str:
    return ", ".join(f"{number:g}" for number in numbers)
