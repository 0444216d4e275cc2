"""ONNX export with dynamic or static shapes, and quantization."""
