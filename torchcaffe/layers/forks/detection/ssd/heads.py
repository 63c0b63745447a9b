"""The shapes that DetectionOutput and MultiBoxLoss ask of their bottoms."""

from collections.abc import Sequence

from .....core.shapes import Shape, count, show
from .....errors import ShapeError


def count_priors(priors: Shape, needs_variances: bool = True) -> int:
    """How many boxes a blob from PriorBox holds."""
    channels = (2,) if needs_variances else (1, 2)
    if len(priors) < 3 or priors[1] not in channels or priors[2] % 4 or count(priors[3:]) != 1:
        raise ShapeError(f"the priors must have shape (1, 2, 4 * count), not {show(priors)}")
    return priors[2] // 4


def check_heads(loc: Shape, conf: Shape, priors: int, values: int, classes: int) -> None:
    """Each prior of each image needs so many location values, and a score for each class."""
    if not loc or loc[:1] != conf[:1]:
        raise ShapeError(f"locations {show(loc)} and scores {show(conf)} differ in their batch")
    if (count(loc[1:]), count(conf[1:])) != (priors * values, priors * classes):
        raise ShapeError(
            f"{priors} priors need {priors * values} location values and {priors * classes} scores "
            f"for each image, but there are {count(loc[1:])} and {count(conf[1:])}. Check "
            "num_classes and the PriorBox layers. For forks that add priors in their code there "
            "are the fork options 'textboxes_priors' and 'faceboxes_priors'. TextBoxes++'s "
            "outlines need use_polygon, in a DetectionOutput; its loss is not supported"
        )


def check_coarse(coarse: Sequence[Shape], batch: int, priors: int, lead: str = "") -> None:
    """RefineDet's first step gives each prior two scores, and perhaps four offsets."""
    for shape, values, name in zip(coarse, (2, 4), ("scores", "offsets"), strict=False):
        if shape[:1] != (batch,) or count(shape[1:]) != priors * values:
            raise ShapeError(
                f"{lead if values == 2 else ''}RefineDet's coarse {name} must have shape "
                f"{show((batch, priors * values))}, not {show(shape)}"
            )
