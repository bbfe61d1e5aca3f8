"""Train a digit sensor from sums alone, and certify the sum of several handwritten digits."""

from lipsense.cli import study

if __name__ == "__main__":
    study("sums", __doc__)
