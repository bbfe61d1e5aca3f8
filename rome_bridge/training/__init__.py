"""How each part of the system is trained, and the cache of trained parts."""
