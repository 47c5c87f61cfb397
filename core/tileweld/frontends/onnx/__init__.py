"""ONNX files to graphs. docs/onnx.md is the guide."""
