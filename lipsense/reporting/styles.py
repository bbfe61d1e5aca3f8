"""How a plot tells its series apart, in colour and in grey."""

from typing import Any

# Any two differ by at least 12 in CIE lightness, and the first few by most.
COLOURS = ("#143d7a", "#f08c00", "#0a0a0a", "#8ad6c0", "#b02246", "#3683bd")
# The counts share no factor, so series of one colour differ in dashes and marker.
_DASHES = ("-", "--", "-.", (0, (6, 1.5, 1, 1.5, 1, 1.5)), ":")
_MARKERS = "osD^v<>"
_HATCHES = ("", "///", "...", "xxx", "\\\\\\")


def line_style(index: int) -> dict[str, Any]:
    return {
        "color": COLOURS[index % len(COLOURS)],
        "linestyle": _DASHES[index % len(_DASHES)],
        "marker": _MARKERS[index % len(_MARKERS)],
    }


def bar_style(index: int) -> dict[str, Any]:
    hatch = _HATCHES[index // len(COLOURS) % len(_HATCHES)]
    return {
        "color": COLOURS[index % len(COLOURS)],
        "hatch": hatch,
        "edgecolor": "white",
        "linewidth": 0,
    }
