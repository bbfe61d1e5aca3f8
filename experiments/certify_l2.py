"""Train Lipschitz sensors through a Markov logic network, and certify them in l2."""

from lipsense.cli import experiment

if __name__ == "__main__":
    experiment("l2", __doc__)
