"""Finding and reading text."""

from . import axes, ctc_decoding, ctc_losses, dense_block, indicator, lstm  # noqa: F401
