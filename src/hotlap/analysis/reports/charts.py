"""Curves over seeds, drawn by matplotlib as SVG that can stand inside a page.

No text of a user's passes through matplotlib, so none is read as mathtext. The page adds titles and the legend itself.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from xml.etree import ElementTree

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.ticker import EngFormatter, ScalarFormatter

from hotlap.analysis.reports.log_summary import POINTS

COLOURS = ("#2f7ed8", "#e8710a", "#1a9e6e", "#d6457f", "#8e6bd4", "#b08b00", "#16a5b8", "#858585")
DASHES = ((), (7, 5), (1, 5))  # the lengths of dash and gap, which tell groups apart once the colours repeat
STYLE = {
    "figure.figsize": (480 / 72, 280 / 72),
    "figure.subplot.left": 0.13,
    "figure.subplot.right": 0.96,
    "figure.subplot.bottom": 0.15,
    "figure.subplot.top": 0.93,
    "font.size": 12,
    "font.sans-serif": ["DejaVu Sans"],
    "svg.fonttype": "none",  # text stays text, so that the page can colour it for a dark screen
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.xmargin": 0,
    "axes.formatter.limits": (-3, 6),
    "grid.color": "#88888844",
    "lines.linewidth": 2,
    "lines.scale_dashes": False,
    "lines.solid_capstyle": "round",
    "lines.dash_capstyle": "round",
    "xtick.bottom": False,
    "ytick.left": False,
}

own_style = matplotlib.style.context(STYLE, after_reset=True)  # sets the user's own settings aside during a call

Points = np.ndarray  # [points, 2]: one run's x and y, in the order of x


class Plotter:
    """Draws one chart after another on the same axes, as making axes takes longer than drawing on them."""

    @own_style
    def __init__(self, labels: Sequence[str]) -> None:
        self._titles = {f"group-{number}": label for number, label in enumerate(labels)}
        self._axes = new_axes()

    @own_style
    def chart(self, x_name: str, groups: Sequence[Sequence[Points]]) -> str | None:
        """Return an `svg` element with a line for each group of seeds, or None if no run has any points."""
        curves = {number: summary for number, seeds in enumerate(groups) if (summary := over_seeds(seeds))}
        if not curves:
            return None
        x, _, low, high = np.concatenate([np.stack(summary) for summary in curves.values()], 1)
        axes = self._axes
        axes.dataLim.update_from_data_xy([(min(0, x.min()), low.min()), (x.max(), high.max())], ignore=True)
        axes.autoscale_view()
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if 10_000 <= x.max() < 1e12 else ScalarFormatter())
        axes.set_xlabel(x_name)
        artists = [each for number in curves for each in _artists(number, len(groups[number]), *curves[number])]
        for artist in artists:
            axes.add_artist(artist)
        svg = inline_svg(axes, self._titles)
        for artist in artists:
            artist.remove()
        return svg


def new_axes() -> Axes:
    axes = FigureCanvasSVG(Figure(frameon=False)).figure.add_subplot(frameon=False)
    axes.locator_params(nbins=6)
    return axes


def inline_svg(axes: Axes, titles: Mapping[str, str], texts: Mapping[str, str] | None = None) -> str:
    """Draw the axes as an element of a page, which has no prolog, ids or fixed size.

    `titles` gives artists their tooltips, and `texts` gives labels their words. Both are by the artist's `gid`.
    """
    for artist in (*axes.lines, *axes.patches, *(tick.gridline for tick in axes.yaxis.get_major_ticks())):
        artist.set_clip_on(False)  # clipping would need ids, which must be unique in the whole page
    axes.figure.canvas.print_svg(document := io.StringIO())  # type: ignore[attr-defined]
    svg = ElementTree.fromstring(document.getvalue())
    figure = svg.find("{*}g")
    assert figure is not None
    for element in list(figure.iter()):
        element.tag, element.tail = element.tag.rpartition("}")[2], None
        if (name := element.attrib.pop("id", "")) in titles:
            element.set("class", "curve")
            ElementTree.SubElement(element, "title").text = titles[name]
        elif texts and name in texts:
            element[0].text = texts[name]
    inline = ElementTree.Element("svg", viewBox=svg.attrib["viewBox"], role="img")
    inline.append(figure)
    return ElementTree.tostring(inline, encoding="unicode")


def line_style(group: int) -> tuple[str, tuple[int, ...]]:
    """Return the colour and the dashes of a group's line."""
    return COLOURS[group % len(COLOURS)], DASHES[group // len(COLOURS) % len(DASHES)]


def _artists(
    group: int, seeds: int, x: np.ndarray, mean: np.ndarray, low: np.ndarray, high: np.ndarray
) -> Iterator[Artist]:
    """Yield a group's line and, if it has several seeds, the band from the lowest to the highest."""
    colour, dashes = line_style(group)
    if seeds > 1:
        outline = np.c_[np.r_[x, x[::-1]], np.r_[low, high[::-1]]]
        yield Polygon(outline, facecolor=colour, alpha=0.18, linewidth=0)
    width = 6 if x[0] == x[-1] else None  # a single point is a line of no length, whose round ends make a dot
    yield Line2D(x, mean, color=colour, linestyle=(0, dashes), linewidth=width, gid=f"group-{group}", zorder=3)


def over_seeds(seeds: Sequence[Points]) -> tuple[np.ndarray, ...]:
    """Return x, and the mean, lowest and highest y of the runs that reach each x, or () if none has points."""
    runs = [points for points in seeds if len(points)]
    if not runs:
        return ()
    grid = np.unique(np.concatenate([run[:, 0] for run in runs]))
    grid = grid[np.linspace(0, len(grid) - 1, max(2, min(len(grid), POINTS))).round().astype(int)]
    values = np.array([np.interp(grid, run[:, 0], run[:, 1], left=np.nan, right=np.nan) for run in runs])
    return grid, np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0)
