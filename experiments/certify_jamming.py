"""Train ROME receivers with Lipschitz experts, and certify them against every jammer."""

from rome_bridge.cli import jamming

if __name__ == "__main__":
    jamming(__doc__)
