"""Train the ROME paper's system, and draw the counterparts of its Figures 9 to 16 and Table III."""

from rome_bridge.cli import figures

if __name__ == "__main__":
    figures(__doc__)
