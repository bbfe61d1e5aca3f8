"""The table that papers print: a row for each model, and a column for each radius."""

import math
import statistics
from collections.abc import Iterator

import numpy as np

from lipsense.reporting.comparison import UNBOUNDED, Comparison, Result
from lipsense.reporting.tables import UNIT_NAMES, Table, grouped, left_out, show_budget, summary

_Z = statistics.NormalDist().inv_cdf(0.975)
_ATTACKS = {  # heading, meaning
    "pgd": ("PGD", "the accuracy under that attack"),
    "autoattack": ("AA", "the accuracy under PGD and then AutoAttack"),
}
_REASONING = {
    "exact": "exact decides through the rules, with their tightest bound",
    "lagrangian": "lagrangian decides through the rules, with a cheaper bound",
    None: "none decides without rules",
}


def wilson_interval(share: float, samples: int) -> tuple[float, float]:
    """The 95% confidence interval of an accuracy."""
    pull = _Z**2 / samples
    centre = (share + pull / 2) / (1 + pull)
    reach = _Z * math.sqrt((share * (1 - share) + pull / 4) / samples) / (1 + pull)
    return centre - reach, centre + reach


def _has_spread(result: Result) -> bool:
    """A checkpoint's seeds change only the attack and the noise, so their spread says little."""
    return result.trained_at is not None and len(result.seeds) > 1


def _accuracy(result: Result, shares: list[float], decimals: int) -> str:
    if not shares or _has_spread(result):
        return summary(shares, 100, decimals)
    share = statistics.mean(shares)
    reach = max(abs(end - share) for end in wilson_interval(share, result.rows[0]["samples"]))
    return f"{100 * share:.{decimals}f} ± {100 * reach:.{decimals}f}"


def _mean(shares: list[float], decimals: int) -> str:
    return f"{100 * statistics.mean(shares):.{decimals}f}" if shares else "-"


def _average_radii(results: list[Result]) -> Iterator[str]:
    """The largest has three digits, and the others as many decimals."""
    means = [[float(radii.mean()) for radii in result.radii()] for result in results]
    bounded = [all(radii.max() < UNBOUNDED for radii in result.radii()) for result in results]
    largest = max((max(m) for m, fine in zip(means, bounded, strict=True) if fine), default=0)
    decimals = max(0, 2 - math.floor(math.log10(largest or 1)))
    for result, each, fine in zip(results, means, bounded, strict=True):
        if not (result.has_radii and fine):
            yield "inf" if result.has_radii else "-"
        elif _has_spread(result) or len(radii := np.mean(result.radii(), 0)) < 2:
            yield summary(each, 1, decimals) if _has_spread(result) else f"{each[0]:.{decimals}f}"
        else:
            reach = _Z * radii.std(ddof=1) / math.sqrt(len(radii))
            yield f"{radii.mean():.{decimals}f} ± {reach:.{decimals}f}"


def _described(comparison: Comparison, result: Result) -> dict[str, str]:
    """The model, and whatever else differs between the rows."""
    trained_at = "-" if result.trained_at is None else show_budget(result.trained_at)
    cells = {"model": result.name}
    models = {(other.name, other.trained_at) for other in comparison.results}
    if len({eps for _, eps in models} - {None}) > 1 or len(dict(models)) < len(models):
        cells["trained at"] = trained_at
    if comparison.varies("certifier"):
        cells["certifier"] = result.certifier
    if comparison.varies("reasoning"):
        cells["reasoning"] = result.reasoning or "none"
    return cells


def _notes(comparison: Comparison) -> Iterator[str]:
    results = comparison.results
    rows = [row for result in results for row in result.rows]
    sizes = {row["samples"] for row in rows}
    count = f", {min(sizes):,} samples" if len(sizes) == 1 else ""
    attacks = (_ATTACKS[attack] for attack in dict.fromkeys(row["attack"] for row in rows))
    yield (
        f"{comparison.data}{count}. Accuracy in % at each {comparison.norm} radius"
        f"{UNIT_NAMES[comparison.unit]}. ACR is the average certified radius, with 0 for a wrong "
        f"answer. {' '.join(f'{name} is {meaning}.' for name, meaning in attacks)}"
    )
    interval = "the longer side of a 95% confidence interval over the samples"
    seeds = {len(result.seeds) if _has_spread(result) else 1 for result in results}
    if len(seeds) > 1:
        yield f"± is the standard deviation over seeds, or with one seed {interval}."
    else:
        spread = f"the standard deviation over {min(seeds)} seeds"
        yield f"± is {interval if 1 in seeds else spread}."
    if not comparison.varies("certifier"):
        yield f"The certifier is {results[0].certifier}."
    for row, *_ in grouped(rows, ["certifier", "confidence"]):
        if row["confidence"]:
            yield (
                f"Each {row['certifier']} certificate holds with probability "
                f"{100 * row['confidence']:.12g}%, and abstaining counts as wrong."
            )
    covered = [{"name": result.name, "covers": result.rows[0].get("covers")} for result in results]
    for group in grouped(covered, ["covers"]):
        if covers := group[0]["covers"]:
            names = ", ".join(dict.fromkeys(each["name"] for each in group))
            yield f"Certified with: {covers}{f' ({names})' * (len(group) < len(results))}."
    shown = {result.reasoning for result in results}
    if shown != {None}:
        meanings = (text for bound, text in _REASONING.items() if bound in shown)
        yield f"Reasoning: {'; '.join(meanings)}."
    if comparison.merged:
        names = " or ".join(bound or "none" for bound in comparison.merged)
        yield f"A row for {names} is left out where its accuracies equal those of a tighter bound."
    if len({row["per_sample"]["label"].tobytes() for row in rows}) > 1:
        yield "The models were tested on different samples."
    elif len({row["test_samples"] for row in rows} - {None}) > 1:
        yield "The models were tested on different samples, or read them in different ways."
    if len({row["domain"] for row in rows} - {None}) > 1:
        yield "The models keep a changed input within different ranges."
    if len({row["units"] for row in rows}) > 1:
        yield "Each model counts the standard deviations of its own training set."
    if not all(result.has_radii for result in results):
        yield "A run that did not search for radii has no ACR, and only its own budgets."


def overview(comparison: Comparison) -> Table:
    results, budgets = comparison.results, {show_budget(e): e for e in comparison.budgets}
    rows = [row for result in results for row in result.rows]
    decimals = 2 if max(row["samples"] for row in rows) > 1000 else 1
    lines = []
    for result, radius in zip(results, _average_radii(results), strict=True):
        line = _described(comparison, result)
        line["samples"] = str(result.rows[0]["samples"])
        line["seeds"] = str(len(result.seeds) if _has_spread(result) else 1)
        line["clean"] = _accuracy(result, result.measured("clean"), decimals)
        for name, eps in budgets.items():
            line[f"certified {name}"] = _accuracy(result, result.certified(eps), decimals)
        line["ACR"] = radius
        for attack, (heading, _) in _ATTACKS.items():
            for name, eps in budgets.items():
                shares = result.measured("attacked", eps, attack=attack)
                line[f"{heading} {name}"] = _mean(shares, decimals)
        line["family clean"] = _mean(result.measured("family_clean"), decimals)
        for name, eps in budgets.items():
            shares = result.measured("family_certified", eps)
            line[f"family certified {name}"] = _mean(shares, decimals)
        lines.append(line | left_out(result.rows[0]))
    idle = {name for name in ("samples", "seeds") if len({line[name] for line in lines}) == 1}
    idle |= {
        name for name in lines[0] if name != "model" and {each.get(name) for each in lines} == {"-"}
    }
    lines = [{name: cell for name, cell in line.items() if name not in idle} for line in lines]
    words = len(_described(comparison, results[0]))
    return Table(lines, words, notes=" ".join(_notes(comparison)), radii=tuple(budgets))
