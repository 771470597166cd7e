"""Where to spend parameters and bytes."""
