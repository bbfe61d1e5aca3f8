"""Poison 1 to 4 attribute sensors in training, and certify what the rules make of them."""

from lipsense.cli import study

if __name__ == "__main__":
    study("attacked", __doc__)
