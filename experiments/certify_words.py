"""Read handwritten words under a word list, and certify whole words with and without it."""

from lipsense.cli import study

if __name__ == "__main__":
    study("words", __doc__)
