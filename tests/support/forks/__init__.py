"""Each module here has `CASES`, for the layers of one task."""
