"""Counting the weights and ops of an ONNX graph."""
