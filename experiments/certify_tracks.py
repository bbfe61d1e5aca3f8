"""Certify a road sign from several frames, some of which the attacker replaces outright."""

from lipsense.cli import study

if __name__ == "__main__":
    study("tracks", __doc__)
