"""Shared plot styling: colors, axes setup, legends, and literal text in any writing system."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from rich.cells import cell_len, set_cell_size
lazy from matplotlib import pyplot

from separa._runtime.text import escape_control_characters

BLUE, RED, GRAY = "#2563a8", "#c2432b", "#9aa3ad"
_PRIMARY_COLORS = [BLUE, "#e08a1e", "#23936b", RED, "#8a5fb8"]
_SERIES_COLORS = [*_PRIMARY_COLORS, "#8c6247", "#d873b0", "#4b525a", "#a5a52a", "#36aecb"]
_SERIES_MARKERS = "o^sX"
N_SERIES_STYLES = len(_SERIES_COLORS) * len(_SERIES_MARKERS)


def get_series_style(index: int) -> dict[str, Any]:
    """Return the color and marker of the class or series at ``index``."""
    cycle, color_index = divmod(index, len(_SERIES_COLORS))
    marker_index = (cycle + color_index) % len(_SERIES_MARKERS)
    return {"color": _SERIES_COLORS[color_index], "marker": _SERIES_MARKERS[marker_index]}


def prepare_axes(ax: Axes | None) -> Axes:
    """Return ``ax``, or new axes if it is None, with the top and right spines hidden."""
    if ax is None:
        ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def truncate_labels(names: Iterable[Any], width: int = 22) -> list[str]:
    """Truncate names to ``width`` terminal cells in the middle, as they often differ at the end."""
    texts, half = [escape_control_characters(name) for name in names], width // 2
    return [
        text
        if cell_len(text) <= width
        else set_cell_size(text, half).strip() + "…" + set_cell_size(text[::-1], half)[::-1].strip()
        for text in texts
    ]


def get_literal_text_properties(texts: Iterable[str]) -> dict[str, Any]:
    """Return text properties that disable mathtext and list fonts that cover ``texts``."""
    families = list(rcParams["font.family"])
    default_font = font_manager.findfont(font_manager.FontProperties())
    missing = set(map(ord, "".join(texts))) - _load_font_codepoints(default_font)
    for font in font_manager.fontManager.ttflist if missing else ():
        is_regular = font.style == "normal" and font.weight in (400, "normal")
        # "Last Resort" maps every code point to a placeholder box.
        if not is_regular or "Last Resort" in font.name:
            continue
        if covered := missing & _load_font_codepoints(font.fname):
            families.append(font.name)
            if not (missing := missing - covered):
                break
    return {"parse_math": False, "usetex": False, "fontfamily": families}


def set_tick_labels(axis: Any, names: Iterable[Any], width: int = 22, **properties: Any) -> None:
    """Label the ticks 0, 1, 2, ... of ``ax.xaxis`` or ``ax.yaxis`` with ``names``."""
    texts = truncate_labels(names, width)
    if axis.axis_name == "x" and sum(cell_len(text) + 2 for text in texts) > 40:
        angle = 45 if len(texts) <= 15 else 90
        properties |= {"rotation": angle, "ha": "right", "va": "center", "rotation_mode": "anchor"}
    axis.set_ticks(range(len(texts)), texts, **get_literal_text_properties(texts), **properties)


def add_legend(ax: Axes, handles: list[Any], names: Iterable[Any], markerscale: float = 1) -> None:
    """Add a legend above the axes, in as many columns as fit."""
    texts = truncate_labels(names)
    axes_width = ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi * 72
    widths = 0.6 * rcParams["font.size"] * (np.array([cell_len(text) for text in texts]) + 4)
    row_widths = {n: sum(map(max, np.array_split(widths, n))) for n in range(2, len(texts) + 1)}
    # Labels are set afterward, because Matplotlib hides those that start with an underscore.
    legend = ax.legend(
        handles,
        [" "] * len(texts),
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=max((n for n, width in row_widths.items() if width <= axes_width), default=1),
        frameon=False,
        markerscale=markerscale,
        borderaxespad=0.2,
        columnspacing=0.9,
        handlelength=1,
        handletextpad=0.3,
    )
    properties = get_literal_text_properties(texts)
    for label, text in zip(legend.get_texts(), texts, strict=True):
        label.set(text=text, **properties)


@cache
def _load_font_codepoints(font_file: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(font_file).get_charmap())
    except OSError:  # Matplotlib's font cache can list an uninstalled font
        return frozenset()
