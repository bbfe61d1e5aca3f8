"""Read strings of digits that end in a Luhn check digit, and certify them with and without it."""

from lipsense.cli import study

if __name__ == "__main__":
    study("codes", __doc__)
