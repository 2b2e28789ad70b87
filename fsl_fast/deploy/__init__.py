"""`export`: ONNX graphs, their checks, and int8."""
