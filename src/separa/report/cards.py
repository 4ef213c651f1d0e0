"""The cards of a report page, and the rendering of the page to HTML."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from separa._runtime.text import escape_control_characters
from separa.io.atomic import check_html_suffix, open_atomic
from separa.report.tables import TextTable

# The SVG has text elements instead of paths, so the browser picks a font for any writing system.
_MATPLOTLIB_STYLE = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.edgecolor": "#69727c",
    "xtick.color": "#39414a",
    "ytick.color": "#39414a",
}
_MISSING_GLYPH_WARNINGS = "Glyph .* missing from|Matplotlib currently does not support"
CARD_WIDTH_INCHES = 4.9


@dataclass(frozen=True)
class Card:
    """A titled plot, table or gallery of (image URI, caption lines). A wide card fills a row."""

    title: str
    caption: str
    plot: Markup | None = None
    table: TextTable | None = None
    gallery: Sequence[tuple[str, Sequence[Any]]] = ()
    is_wide: bool = False


def build_plot_card(
    title: str,
    caption: str,
    draw: Callable[[Axes], Any],
    height: float = 3.4,
    width: float = CARD_WIDTH_INCHES,
) -> Card:
    """Build a card with the SVG of ``draw(ax)``; ``height`` and ``width`` are in inches."""
    svg = io.StringIO()
    styles: list[Any] = ["default", _MATPLOTLIB_STYLE, {"svg.hashsalt": title}]
    with style.context(styles), warnings.catch_warnings():
        warnings.filterwarnings("ignore", _MISSING_GLYPH_WARNINGS)
        figure = Figure((width, height), layout="constrained")
        draw(figure.subplots())
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(svg, format="svg", metadata=metadata)
    text = svg.getvalue()
    plot = Markup(text[text.index("<svg") :])
    return Card(title, caption, plot, is_wide=width > CARD_WIDTH_INCHES)


def encode_data_uri(image: Image.Image) -> str:
    """Encode ``image`` as a PNG data URI."""
    png = io.BytesIO()
    image.save(png, "PNG")
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


def _escape_value(value: Any) -> str:
    return value if isinstance(value, Markup) else escape_control_characters(value)


def write_page(
    path: str | os.PathLike[str],
    kind: str,
    title: str | None,
    *,
    metrics: Sequence[tuple[str, str, str]],
    summary: Sequence[str],
    notes: Sequence[str],
    sections: dict[str, list[Card]],
) -> None:
    """Render the page and write it atomically. Each of ``metrics`` is (name, value, detail)."""
    check_html_suffix(Path(path))
    environment = Environment(
        loader=PackageLoader("separa.report"),
        autoescape=True,
        finalize=_escape_value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        kind=kind,
        title=title,
        metrics=metrics,
        summary=summary,
        notes=notes,
        sections=sections,
        version=version("separa"),
    )
    with open_atomic(path) as stream:
        stream.write(page.encode())
