"""Train Lipschitz sensors through a Markov logic network, and certify them in l-infinity."""

from lipsense.cli import experiment

if __name__ == "__main__":
    experiment("linf", __doc__)
