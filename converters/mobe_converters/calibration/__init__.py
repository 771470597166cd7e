"""Calibration text, and what the model does on it."""
