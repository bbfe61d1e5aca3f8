"""Models on disk: our own file format, and export to other formats."""
