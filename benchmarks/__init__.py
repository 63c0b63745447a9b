"""What scripts/benchmark and scripts/gpu-check measure. docs/performance.md has the method."""
