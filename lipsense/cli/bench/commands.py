"""Reading data, and whole commands in a process of their own."""

import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from lipsense.cli.bench.timing import Job, Rows, Tables, median_seconds, peak_megabytes, peer
from lipsense.data import Dataset, load_dataset
from lipsense.experiment.runner import train
from lipsense.storage import model_file

_COUNTS = 1000, 10_000, 100_000  # images in a file
_TABLE_ROWS = 50_000
# A child's ru_maxrss starts at its parent's, so the child reports its own peak.
_MEASURED = """import atexit, pathlib, sys
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(status.read_text() if status.exists() else "", file=sys.stderr))
from lipsense.cli import main
main()"""


def _write_files(folder: Path, data: Dataset) -> None:
    pixels, labels = data.test.x[:, 0].mul(255).round().byte().numpy(), data.test.y.numpy()
    for count in 1, *_COUNTS:
        rows = np.arange(count) % len(pixels)
        np.savez(folder / f"{count}.npz", x=pixels[rows], y=labels[rows])
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"images/{label}/{index}.png")
    table = np.random.default_rng(0).normal(size=(_TABLE_ROWS, 31))
    table[:, 0] = table[:, 0] > 0
    header = ",".join(["label", *(f"f{n}" for n in range(30))])
    np.savetxt(folder / "table.csv", table, "%.6g", ",", header=header, comments="")


def _loading(folder: Path) -> Rows:
    import torchvision

    def image_folder() -> object:
        images = torchvision.datasets.ImageFolder(
            folder / "images", torchvision.transforms.ToTensor()
        )
        return torch.stack([x for x, _ in images])

    pandas, cpu, rows = peer("pandas"), torch.device("cpu"), []
    largest = f"{_COUNTS[-1]}.npz"
    jobs: dict[str, tuple[str, Job | None]] = {
        "images": ("ImageFolder", image_folder),
        largest: ("numpy", lambda: np.load(folder / largest)["x"] / np.float32(255)),
        "table.csv": (
            "pandas",
            pandas and functools.partial(pandas.read_csv, folder / "table.csv"),
        ),
    }
    for name, (other, theirs) in jobs.items():
        ours = functools.partial(load_dataset, folder / name)
        row = {
            "source": name,
            "seconds": median_seconds(ours, cpu),
            "peak MB": peak_megabytes(ours, cpu),
        }
        if theirs:
            row |= {"peer": other, "its seconds": median_seconds(theirs, cpu)}
            row["its peak MB"] = peak_megabytes(theirs, cpu)
        rows.append(row)
    return rows


def _command(folder: Path, line: str) -> dict[str, object]:
    start, arguments = time.perf_counter(), [sys.executable, "-c", _MEASURED, *line.split()]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, check=True)
    seconds, peak = time.perf_counter() - start, done.stderr.partition("VmHWM:")[2].split()
    return {
        "lipsense ...": line,
        "seconds": seconds,
        "peak MB": int(peak[0]) // 1024 if peak else None,
    }


def tables(device: torch.device) -> Tables:
    data = load_dataset("mnist-5k")
    with tempfile.TemporaryDirectory() as name:
        _write_files(folder := Path(name), data)
        sizes = f"{len(data.test):,} PNG files, {_COUNTS[-1]:,} images and {_TABLE_ROWS:,} rows"
        yield f"Reading {sizes} of 30", _loading(folder)
        model = train(data, backend="groupsort", norm="l2", epochs=30, device=str(device))
        model_file.save(model, folder / "model")
        options = f"--reasoning exact --device {device}"
        lines = ["--help", "train --help", f"predict model 1.npz --device {device}"]
        lines += [f"certify model {count}.npz {options}" for count in _COUNTS]
        yield (
            "Whole commands, on a groupsort model in l2",
            [_command(folder, line) for line in lines],
        )
