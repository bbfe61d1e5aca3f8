"""Runs `rome_figures.py`: measures each figure once, and writes its data and its plot."""

from pathlib import Path

import torch

from lipsense.distributed import progress_bar
from lipsense.experiment.folder import RunFolder, describe_run
from lipsense.reporting.panels import draw
from lipsense.reporting.tables import Row, grouped, rows_as_csv
from rome_bridge.experiment import paper_tables
from rome_bridge.experiment.figures import FIGURES, FigureSetup
from rome_bridge.experiment.reference import COUNTERPARTS, read_reference
from rome_bridge.experiment.scenario import Scenario
from rome_bridge.experiment.settings import FigureSettings
from rome_bridge.models.link import LinkMetadata

_OUTPUT_PATTERNS = ("figure*.*", "table3.*", "section4.*", "reference.p[nd][gf]")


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


def _reports(rows: list[Row], published: list[Row], title: str) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for group in grouped(rows, ["figure"]):
        files |= _files(group[0]["figure"], group, title)
    ours = [
        row | {"panel": column.replace("_", " "), "series": "lipsense"}
        for column, place in COUNTERPARTS.items()
        for row in rows
        if (row["figure"], row.get("series")) == place
    ]
    return files | (draw([*ours, *published], title, "reference") if published else {})


@torch.no_grad()
def draw_all(settings: FigureSettings) -> Path:
    published = read_reference(settings.reference) if settings.reference else []
    scenario = Scenario(settings, LinkMetadata())
    run = describe_run(settings, scenario.data, None, scenario.device)
    del run["settings"]["figure"], run["settings"]["reference"]  # later runs may add either
    needed = [figure for figure, _ in COUNTERPARTS.values()] if published else []
    wanted = dict.fromkeys([*settings.figure, *needed])
    with RunFolder(settings.out, run, "figures.json", _OUTPUT_PATTERNS) as out:
        for seed in settings.seed:
            if missing := [name for name in wanted if not out.has(figure=name, seed=seed)]:
                setup = FigureSetup(scenario.system(out.folder, seed), scenario.test, seed)
            for name in progress_bar(missing, desc="figures"):
                with torch.random.fork_rng():
                    found = _measure(name, setup, scenario)
                shared = {"figure": name, "seed": seed, "overlap": run["overlap"]}
                out.rows += [shared | row for row in found]
                out.commit()
        out.commit(lambda: _reports(out.rows, published, scenario.title))
    return out.folder
