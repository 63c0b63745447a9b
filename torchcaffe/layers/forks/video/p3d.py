"""P3D's Pooling3D, which is Caffe's Pooling with a third axis."""

from ....errors import DefinitionError, quoted
from ....formats.schema import Message, enum_name, given
from ...registry import fork_layer
from ...stock.pooling import read_window
from ...stock.pooling_window import Window
from .windows import WindowPooling

_PLANAR = (
    *("kernel_size", "kernel_h", "kernel_w", "global_pooling"),
    *("stride", "stride_h", "stride_w", "pad", "pad_h", "pad_w"),
)


@fork_layer(
    "Pooling3D", lambda spec: bool(given(spec.pooling3d_param, "kernel_l", "global_pooling"))
)
class P3DPooling(WindowPooling):
    """P3D's, with `kernel_l`, `stride_l` and `pad_l`: MAX with the mask top, and AVE; global."""

    def __init__(self, spec: Message) -> None:
        settings = spec.pooling3d_param
        if others := given(settings, "kernel_depth", "temporal_stride"):
            raise DefinitionError(f"it mixes P3D's fields with C3D's {quoted(others)}")
        planar = {name: getattr(settings, name) for name in given(settings, *_PLANAR)}
        window = read_window(type(spec.pooling_param)(**planar))
        self.global_pooling = window is None
        if window is None and (settings.stride_l != 1 or settings.pad_l):
            raise DefinitionError("global_pooling takes no kernel, stride or pad")
        window = window or Window((1, 1), (1, 1), (0, 0))
        kernel = (1 if self.global_pooling else settings.kernel_l, *window.kernel)
        stride, pad = (settings.stride_l, *window.stride), (settings.pad_l, *window.pad)
        self._set_window(enum_name(settings, "pool"), kernel, stride, pad)
        self._require_small_pad()
        self._allow_mask(len(spec.top))

    def _drops_empty_window(self, axis: int) -> bool:
        return any(self.pad)
