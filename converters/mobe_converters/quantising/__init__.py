"""Weights to few bits, with the least harm to the output."""
