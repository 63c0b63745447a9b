"""Face recognition."""

from . import center_loss, unit_norm  # noqa: F401
