"""Checkpoints in; MoBE checkpoints and ONNX files out. The public API is `mobe_export`."""
