"""Tables and plots, for every script."""
