"""Every backend on MNIST and CIFAR-10, in both norms, with equal training time.

These are the layouts of Tables 1 to 4 of the Lipschitz sensing-reasoning paper. Run the same
command again to resume.
"""

import argparse
import itertools
from pathlib import Path

from lipsense.cli import plain_errors
from lipsense.cli.options import count, positive
from lipsense.experiment.settings import Settings

SLOW = "cnn-cap", "cnn-smoothing"
BACKENDS = "linf-dist", "sortnet", "groupsort", "interval-net", "cnn-ibp", "cnn-crown-ibp", *SLOW


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data-dir", type=Path, default=Path("data"), help="torchvision's root")
    add("--cifar", default="cifar10", help="cifar10, or a folder of its images")
    add("--seconds", type=positive, default=20, help="training time for each model")
    add("--limit", type=count, default=1000, help="test images; slow certifiers get a fifth")
    add("--out", type=Path, default=Path("runs/backend-tables"))
    options = parser.parse_args()

    from lipsense.data import load_dataset
    from lipsense.experiment import runner
    from lipsense.experiment.reports import write_report

    folders = []
    for dataset, budgets in ("mnist", [0.1, 0.25]), (options.cifar, [2 / 255, 8 / 255]):
        data = load_dataset(dataset, options.data_dir)
        for norm, name in itertools.product(("linf", "l2"), BACKENDS):
            settings = Settings(
                norm=norm,
                dataset=dataset,
                backend=[name],
                eps=budgets,
                reasoning=["exact"],
                seconds=options.seconds,
                limit=max(1, options.limit // 5) if name in SLOW else options.limit,
                out=options.out / data.name / norm / name,
            )
            folders.append(runner.Experiment(settings, data).run().folder)
    print(write_report(folders, options.out / "report"))


if __name__ == "__main__":
    with plain_errors():
        main()
