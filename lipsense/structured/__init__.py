"""Several inputs under one set of rules."""
