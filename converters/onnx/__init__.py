"""What only an export to ONNX needs."""
