"""The layer types. Every file here is imported, so a new type needs no other change."""
