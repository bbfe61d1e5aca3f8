"""Experiments on when reasoning helps. Each module has a `run(settings)`."""
