"""Files: atomic writes, locks, the safetensors container, tables, and code that the user names."""
