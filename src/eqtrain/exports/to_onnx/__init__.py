"""A converter from the operations that a function traces to, into ONNX's."""
