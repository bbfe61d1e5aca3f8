"""Gathers the rows of one or more runs by model, and the models into those that can be compared."""

import collections
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np

from lipsense.reporting.tables import Row, RunResults, grouped, show_budget

UNBOUNDED = 1e30  # the search passes this radius only where no input at all changes the answer
_TIGHTEST_FIRST = ("exact", "lagrangian", None)
# Settings that a model does not depend on, or that each row states for itself.
_PER_ROW = ("backend", "certifier", "reasoning", "eps", "seed", "device", "checkpoint")
_LONGEST_NAME = 32


@dataclass(frozen=True)
class Result:
    """One model under one certifier and reasoning bound: its rows at every budget and seed.

    A row also holds its `per_sample` numbers. `trained_at` is None for a checkpoint.
    """

    name: str
    certifier: str
    reasoning: str | None
    trained_at: float | None
    rows: list[Row]

    @property
    def seeds(self) -> list[list[Row]]:
        return grouped(self.rows, ["seed"])

    @property
    def has_radii(self) -> bool:
        return all(row["has_radii"] for row in self.rows)

    def radii(self) -> list[np.ndarray]:
        """For each seed, each sample's radius. It is 0 where the answer is wrong."""
        samples = (rows[0]["per_sample"] for rows in self.seeds)
        return [each["radius"] * each["clean"] for each in samples]

    def measured(self, field: str, eps: float | None = None, **others: Any) -> list[float]:
        """For each seed that has one, this field of its row at eps, or at any budget."""
        wanted = (others | ({} if eps is None else {"eps": eps})).items()
        found = (next((r for r in rows if wanted <= r.items()), {}) for rows in self.seeds)
        return [row[field] for row in found if field in row]

    def certified(self, eps: float) -> list[float]:
        """For each seed, the certified accuracy. It comes from the radii if no row has it."""
        found = self.measured("certified", eps)
        if len(found) == len(self.seeds) or not self.has_radii:
            return found
        return [float(np.mean((radii >= eps) & (radii > 0))) for radii in self.radii()]


@dataclass(frozen=True)
class Comparison:
    """Results on one data set, under one threat. `merged` are the reasoning bounds that are
    left out somewhere, since they give the same accuracies as a tighter one."""

    data: str
    norm: str
    unit: str | None
    budgets: list[float]
    results: list[Result]
    merged: list[str | None]

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.data, self.results[0].rows[0]["categories"]]))

    def varies(self, field: str) -> bool:
        return len({getattr(result, field) for result in self.results}) > 1


def model_name(checkpoint: object) -> str:
    """A file's stem, or its folder's name for the `model` of a run."""
    path = PurePath(str(checkpoint))
    if ":" in path.name:
        return path.name
    return (path.stem == "model" and path.parent.name) or path.stem


def _has_radii(run: dict[str, Any], row: Row, samples: np.ndarray) -> bool:
    """Radii understate a certifier that was tried at eps alone, as slow ones were in 0.1.0."""
    if "release" not in run["inputs"]:
        return not run["settings"].get("eps_only")
    return "+" not in row["certifier"] and not np.isin(samples["radius"], [0, row["eps"]]).all()


def _categories(row: Row, inputs: dict[str, Any]) -> str | None:
    """How a table's categories may move. Given budgets say for themselves what is fixed."""
    if changes := row.get("category_changes"):
        return f"category changes: {changes}"
    are_fixed = inputs.get("columns", {}).get("categories") and row["unit"] != "budgets"
    return "categories fixed" if are_fixed else None


def _annotated(source: str, results: RunResults) -> Iterator[Row]:
    """Each row, with what identifies its model and its comparison."""
    run = results.run
    settings, inputs = run["settings"], run["inputs"]
    recipe = {key: value for key, value in settings.items() if key not in _PER_ROW}
    # Other backends of the same run do not matter.
    shared = {key: value for key, value in inputs.items() if not key.startswith("code of ")}
    if settings.get("seconds"):  # a faster machine trains further
        recipe["hardware"] = run["hardware"]
    for row in results.rows:
        given, samples = settings["checkpoint"], results.samples(row)
        name = model_name(given) if given else row["backend"]
        name += f", sigma {settings['sigma']:g}" if settings.get("sigma") else ""
        code = inputs.get(f"code of {given or row['backend']}")
        trained_at = settings.get("train_eps")
        trained_at = row["eps"] if trained_at is None and not given else trained_at
        yield row | {
            "source": source,
            "name": name,
            "trained_at": trained_at,
            "identity": json.dumps([name, trained_at, recipe, shared, code], sort_keys=True),
            "data": run["data"].removesuffix(" (every sample)"),
            "units": json.dumps(inputs.get("units")),
            "given_units": json.dumps(inputs["units"]) if row["unit"] == "budgets" else None,
            "categories": _categories(row, inputs),
            "test_samples": inputs.get("test samples"),
            "domain": tuple(inputs["domain"] or ()) if "domain" in inputs else None,
            "attack": row.get("attack", "pgd"),
            "per_sample": samples,
            "has_radii": _has_radii(run, row, samples),
        }


def _told_apart(rows: list[Row]) -> list[Row]:
    """Numbers any repeats of one measurement, and adds its run to a name that two models share."""
    seen = collections.Counter[tuple[Any, ...]]()
    for row in rows:
        key = tuple(row[k] for k in ("identity", "certifier", "reasoning", "eps", "seed"))
        row["repeat"], seen[key] = seen[key], seen[key] + 1
    # One trained model may serve several budgets, and another run's model is not the same one.
    for group in grouped((r for r in rows if r["trained_at"] is not None), ["identity", "seed"]):
        for repeat, run in enumerate(grouped(group, ["source"])):
            for row in run:
                row["repeat"] = repeat
    for group in grouped(rows, ["name", "trained_at"]):
        if len(models := grouped(group, ["identity", "repeat"])) > 1:
            for model in models:
                source = model[0]["source"]
                for row in model:
                    row["name"] = source if source == row["name"] else f"{row['name']} ({source})"
    return rows


def _accuracies(result: Result, budgets: Sequence[float]) -> list[Any]:
    fields = "clean", "attacked", "family_clean", "family_certified"
    return [[result.certified(e), *(result.measured(f, e) for f in fields)] for e in budgets]


def _comparison(rows: list[Row]) -> Comparison:
    budgets, results, merged = sorted({row["eps"] for row in rows}), [], []
    for model in grouped(_told_apart(rows), ["identity", "repeat", "certifier"]):
        row = model[0]
        common = Result(row["name"], row["certifier"], None, row["trained_at"], [])
        bounds = {group[0]["reasoning"]: group for group in grouped(model, ["reasoning"])}
        kept: list[Result] = []
        for bound in filter(bounds.__contains__, _TIGHTEST_FIRST):
            result = replace(common, reasoning=bound, rows=bounds[bound])
            if kept and _accuracies(result, budgets) == _accuracies(kept[-1], budgets):
                merged.append(bound)
            else:
                kept.append(result)
        results += kept
    about = (rows[0][key] for key in ("data", "norm", "unit"))
    return Comparison(*about, budgets, results, list(dict.fromkeys(merged)))  # type: ignore[call-arg]


def comparisons(runs: Mapping[str, RunResults]) -> list[Comparison]:
    """Runs by name. Those that differ only in their seeds give one result for each model."""
    rows = [row for source, results in runs.items() for row in _annotated(source, results)]
    threat = "data", "norm", "unit", "given_units", "categories"
    return list(map(_comparison, grouped(rows, threat)))


def _shortened(name: str) -> str:
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def labels(results: Sequence[Result]) -> list[str]:
    """For a legend: each result's model, and only what else tells it from the others."""
    found = []
    names = {result.name: _shortened(result.name) for result in results}
    if len(set(names.values())) < len(names):
        names = {name: name for name in names}
    for result in results:
        same = [other for other in results if other.name == result.name]
        parts = [names[result.name]] if len(names) > 1 or len(results) == 1 else []
        if result.trained_at is not None and len({other.trained_at for other in same}) > 1:
            parts.append(f"ε = {show_budget(result.trained_at)}")
        if len({other.certifier for other in same}) > 1:
            parts.append(result.certifier)
        if len({other.reasoning for other in same}) > 1:
            parts.append(result.reasoning or "no reasoning")
        found.append(", ".join(parts) or names[result.name])
    return found
