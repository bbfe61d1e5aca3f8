"""Runs `rome_figures.py`: measures each figure once, and writes its data and its plot."""

import contextlib
from pathlib import Path

import torch

from lipsense.experiment.folder import (
    UNFINISHED,
    describe_run,
    new_folder,
    resume,
    stopped_run,
    write_index,
)
from lipsense.experiment.panels import draw
from lipsense.experiment.tables import Row, rows_as_csv
from lipsense.files import write_atomically
from lipsense.team import progress_bar
from rome_bridge.experiment import paper_tables
from rome_bridge.experiment.figures import FIGURES, FigureSetup
from rome_bridge.experiment.reference import BESIDE, read_reference
from rome_bridge.experiment.scenario import Scenario
from rome_bridge.experiment.settings import FigureSettings

_INDEX = "figures.json"


def _measure(name: str, setup: FigureSetup, scenario: Scenario) -> list[Row]:
    if name == "table3":
        return paper_tables.costs(setup, scenario.test.x)
    if name == "section4":
        return paper_tables.distortions(setup, scenario.subset[: scenario.options.subset or 2])
    return [row for part in FIGURES[name][1](setup) for row in part]


def _files(name: str, rows: list[Row], title: str) -> dict[str, bytes]:
    stem = f"figure{name}" if name in FIGURES else name
    files = {f"{stem}.csv": rows_as_csv(rows).encode()}
    if name in FIGURES:
        return files | draw(rows, f"{FIGURES[name][0]}\n{title}", stem)
    table = paper_tables.as_table(rows)
    return files | {f"{stem}.md": table.markdown().encode(), f"{stem}.tex": table.latex().encode()}


@torch.no_grad()
def draw_all(settings: FigureSettings) -> Path:
    published = read_reference(settings.reference) if settings.reference else []
    scenario = Scenario(settings, {})
    run = describe_run(settings, scenario.data, None, scenario.device)
    del run["settings"]["figure"], run["settings"]["reference"]  # later runs may add either
    folder = settings.out or stopped_run(run, _INDEX) or new_folder()
    rows = resume(index := folder / _INDEX, run)
    (folder / UNFINISHED).mkdir(parents=True, exist_ok=True)
    write_index(index, run, rows)
    needed = [figure for figure, _ in BESIDE.values()] if published else []
    wanted = list(dict.fromkeys([*settings.figure, *needed]))
    for seed in dict.fromkeys(settings.seed):
        missing = [
            n for n in wanted if not any((r["figure"], r["seed"]) == (n, seed) for r in rows)
        ]
        if not missing:
            continue
        setup = FigureSetup(scenario.system(folder, seed), scenario.test, seed)
        for name in progress_bar(missing, desc="figures"):
            with torch.random.fork_rng():
                rows += [
                    {"figure": name, "seed": seed} | r for r in _measure(name, setup, scenario)
                ]
            write_index(index, run, rows)
    files: dict[str, bytes] = {}
    for name in wanted:
        files |= _files(name, [row for row in rows if row["figure"] == name], scenario.title)
    if published:
        ours = [
            row | {"panel": column.replace("_", " "), "series": "lipsense"}
            for column, place in BESIDE.items()
            for row in rows
            if (row["figure"], row.get("series")) == place
        ]
        files |= draw([*ours, *published], scenario.title, "reference")
    for name, content in files.items():
        write_atomically(folder / name, content)
    with contextlib.suppress(OSError):  # another script's work may be in it
        (folder / UNFINISHED).rmdir()
    return folder
