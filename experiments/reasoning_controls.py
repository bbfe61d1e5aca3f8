"""Compare the rules with no rules, random attributes and a learned head, at equal cost."""

from lipsense.cli import study

if __name__ == "__main__":
    study("controls", __doc__)
