"""The maths of the `select` form: pure functions on tensors."""
