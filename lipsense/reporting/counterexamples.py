"""Saves the inputs that an attack found, and draws some beside their originals."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from einops import rearrange

from lipsense.reporting.styles import COLOURS

FORMAT = 1
_PICTURES, _CHARTS, _FEATURES = 6, 3, 8  # how many of each are drawn


@dataclass(frozen=True)
class Counterexamples:
    """Inputs `x` close to the test samples `original`, which are number `index` of the test set.

    The model gives each original its label `y`, and each x the class `prediction`, or -1.
    """

    index: np.ndarray
    original: np.ndarray
    x: np.ndarray
    y: np.ndarray
    prediction: np.ndarray

    def as_npz(self) -> bytes:
        np.savez(file := io.BytesIO(), format=FORMAT, **vars(self))
        return file.getvalue()

    def as_png(
        self,
        classes: Sequence[str],
        domain: tuple[float, float] | None,
        features: Sequence[str] | None,
        units: Sequence[float] | None,
    ) -> bytes:
        """Images lie side by side, signals on top of each other, and vectors list their changes."""
        from matplotlib.figure import Figure

        most = _PICTURES if self.x.ndim == 4 else _CHARTS
        rows = np.linspace(0, len(self.x) - 1, min(most, len(self.x))).round().astype(int)
        names = [*(_short(name, 14) for name in classes), "(abstains)"]
        titles = [
            f"#{self.index[r]}: {names[self.y[r]]} → {names[self.prediction[r]]}" for r in rows
        ]
        before, after = self.original[rows].astype(float), self.x[rows].astype(float)
        if self.x.ndim == 4:
            figure = Figure(figsize=(4.2, 1.6 * len(rows) + 0.35))
            _pictures(figure.add_axes((0.02, 0.01, 0.96, 0.98)), before, after, titles, domain)
        elif self.x.ndim == 2:
            height = 0.2 * len(rows) * (min(_FEATURES, before.shape[1]) + 2) + 0.6
            figure = Figure(figsize=(6.4, height))
            axes = figure.add_axes((0.55, 0.55 / height, 0.4, 1 - 0.6 / height))
            _changes(axes, before, after, titles, features, units)
        else:
            figure = Figure(figsize=(6.4, 2.2 * len(rows)), layout="constrained")
            for place, signals in enumerate(zip(before, after, titles, strict=True), 1):
                _signals(figure.add_subplot(len(rows), 1, place), *signals)
        figure.savefig(file := io.BytesIO(), format="png", dpi=120)
        return file.getvalue()


def _short(name: str, most: int) -> str:
    return name if len(name) <= most else f"{name[: most - 1]}…"


def _pictures(
    axes: Any,
    before: np.ndarray,
    after: np.ndarray,
    titles: Sequence[str],
    domain: tuple[float, float] | None,
) -> None:
    """A row for each image. Channels that are no colours are averaged."""
    low, high = domain or (min(before.min(), after.min()), max(before.max(), after.max()))
    change = after - before
    change /= 2 * np.abs(change).max((1, 2, 3), keepdims=True)
    tiles = np.stack([(before - low) / (high - low), (after - low) / (high - low), change + 0.5])
    tiles = tiles if tiles.shape[2] == 3 else tiles.mean(2, keepdims=True).repeat(3, 2)
    axes.set(xlim=(0, 3.2), ylim=(1.25 * len(titles), -0.25))
    for row, (title, three) in enumerate(
        zip(titles, rearrange(tiles.clip(0, 1), "k n c h w -> n k h w c"), strict=True)
    ):
        top = 1.25 * row + 0.25
        axes.text(0, top - 0.05, title, fontsize="small", parse_math=False)
        for column, tile in enumerate(three):
            left = 1.1 * column
            axes.imshow(tile, extent=(left, left + 1, top + 1, top), interpolation="nearest")
    for column, heading in enumerate(["original", "counter-example", "change, magnified"]):
        axes.text(1.1 * column + 0.5, -0.08, heading, ha="center", fontsize="small")
    axes.set_axis_off()


def _changes(
    axes: Any,
    before: np.ndarray,
    after: np.ndarray,
    titles: Sequence[str],
    features: Sequence[str] | None,
    units: Sequence[float] | None,
) -> None:
    """For each vector, the features that moved furthest, with both of their values."""
    size, line = before.shape[1], 0
    scales = np.ones(size) if units is None else np.array(units, float)
    names = features if features and len(features) == size else None
    form = {"transform": axes.get_yaxis_transform(), "va": "center", "parse_math": False}
    for old, new, title in zip(before, after, titles, strict=True):
        change = (new - old) / np.where(scales > 0, scales, 1)
        # A missing cell that was filled comes first, and then a changed category, whose unit is 0.
        rank = np.abs(change) * np.where(scales > 0, 1, 1e30)
        order = [i for i in np.argsort(-np.nan_to_num(rank, nan=np.inf), kind="stable") if rank[i]]
        more = f" ({_FEATURES} of {len(order)} changes)" * (len(order) > _FEATURES)
        axes.text(-1.33, line, title + more, fontsize="small", weight="bold", **form)
        places = line + 1 + np.arange(len(order := order[:_FEATURES]))
        axes.barh(places, np.nan_to_num(change[order]), color=COLOURS[0])
        for place, i in zip(places, order, strict=True):
            name = _short(names[i], 20) if names else f"feature {i}"
            text = f"{name}: {'missing' if np.isnan(old[i]) else f'{old[i]:.6g}'} → {new[i]:.6g}"
            axes.text(-0.02, place, text, ha="right", fontsize="small", **form)
        line += len(order) + 2
    label = "change" if units is None else "change, in each feature's unit"
    axes.set(xlabel=label, yticks=[], ylim=(line - 1, -1), frame_on=False)


def _signals(axes: Any, old: np.ndarray, new: np.ndarray, title: str) -> None:
    axes.plot(old.ravel(), color=COLOURS[0], linewidth=1, label="original")
    axes.plot(new.ravel(), "--", color=COLOURS[1], linewidth=1, label="counter-example")
    axes.set_title(title, fontsize="medium", parse_math=False)
    axes.set_xlabel("position, one channel after another")
    axes.legend(loc="upper right", fontsize="small")
