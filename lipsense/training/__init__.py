"""The training loop, and the margins that it raises."""
