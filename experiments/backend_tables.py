"""Tables 1 to 4 and Figure 2 of the Lipschitz sensing-reasoning paper, with equal training time.

It takes about 4.5 core-hours. Give the same command again to resume.
"""

import argparse
from pathlib import Path

from lipsense.cli import plain_errors
from lipsense.cli.options import count, positive
from lipsense.experiment.studies.settings import TableSettings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("--data-dir", type=Path, metavar="DIR", help="torchvision's root (default: data)")
    add("--mnist", metavar="DATA", help="mnist (default), mnist-5k, or a file of its images")
    add("--cifar", metavar="DATA", help="cifar10 (default), or a file or folder of its images")
    add("--tables", nargs="*", type=int, choices=range(1, 5), help="default: all")
    add("--no-figure", dest="figure", action="store_false", help="leave out Figure 2")
    add("--backend", nargs="+", metavar="NAME", help="default: the paper's five methods")
    add("--seconds", type=positive, help="for an MNIST model (default: 180); CIFAR-10 gets twice")
    add("--limit", type=count, help="test images (default: all, and 1000 for slow certifiers)")
    add("--jobs", type=count, help="models at a time, each on its share of the cores (default: 1)")
    add("--device", metavar="DEV", help="default: cuda if present")
    add("--out", type=Path, metavar="DIR", help="default: runs/backend-tables")
    options = TableSettings(**vars(parser.parse_args()))

    from lipsense.experiment.studies import paper_tables

    print(paper_tables.run(options))


if __name__ == "__main__":
    with plain_errors():
        main()
