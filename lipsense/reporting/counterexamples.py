"""Saves the inputs that an attack found, and draws some beside their originals."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from einops import rearrange

from lipsense.reporting.styles import COLOURS

FORMAT = 1
_PICTURES, _CHARTS, _FEATURES = 8, 3, 8  # how many of each are drawn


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
            figure = Figure(figsize=(4.2, 1.25 * len(rows) + 0.4))
            _pictures(figure.add_axes((0.02, 0.01, 0.96, 0.98)), before, after, titles, domain)
        else:
            figure = Figure(figsize=(6.4, 2.4 * len(rows)))
            places = {"left": 0.45 if self.x.ndim == 2 else 0.1, "right": 0.96, "hspace": 0.65}
            places |= {"top": 1 - 0.13 / len(rows), "bottom": 0.2 / len(rows)}
            grid = figure.subplots(len(rows), squeeze=False, gridspec_kw=places)[:, 0]
            for axes, old, new, title in zip(grid, before, after, titles, strict=True):
                axes.set_title(title, fontsize="medium", parse_math=False)
                if old.ndim == 1:
                    _changes(axes, old, new, features, units)
                else:
                    _signals(axes, old.ravel(), new.ravel())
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
        axes.text(1.1 * column + 0.5, -0.08, heading, ha="center", fontsize="small", weight="bold")
    axes.set_axis_off()


def _changes(
    axes: Any,
    old: np.ndarray,
    new: np.ndarray,
    features: Sequence[str] | None,
    units: Sequence[float] | None,
) -> None:
    """The features that moved furthest, with both of their values."""
    scales = np.ones_like(old) if units is None else np.array(units, float)
    change = (new - old) / np.where(scales > 0, scales, 1)
    order = [i for i in np.argsort(-np.abs(change), kind="stable")[:_FEATURES] if change[i]]
    names = features if features and len(features) == len(old) else None
    lines = [
        f"{_short(names[i], 20) if names else f'feature {i}'}: {old[i]:.6g} → {new[i]:.6g}"
        for i in order
    ]
    axes.barh(range(len(order)), change[order], color=COLOURS[0])
    axes.set_yticks(range(len(order)), lines, fontsize="small", parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel("change" if units is None else "change, in each feature's unit")


def _signals(axes: Any, old: np.ndarray, new: np.ndarray) -> None:
    axes.plot(old, color=COLOURS[0], linewidth=1, label="original")
    axes.plot(new, "--", color=COLOURS[1], linewidth=1, label="counter-example")
    axes.set_xlabel("position, one channel after another")
    axes.legend(loc="upper right", fontsize="small")
