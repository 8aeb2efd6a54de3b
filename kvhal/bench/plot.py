"""Draws medians as bars, with whiskers from the lowest round to the highest."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from kvhal.bench.timing import Spread
from kvhal.errors import SetupError

_FORMATS = (".png", ".svg", ".pdf")
_OURS, _OTHERS = "#1f6fb5", "#a0a4a8"
# Labels may hold a user's text, which is no formula. The salt keeps an SVG the same for the same figures.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "kvhal", "font.size": 9}


class Panel(NamedTuple):
    title: str
    unit: str
    bars: Mapping[str, Spread]
    """The bars by label. Where some labels start with "kvhal", only those are coloured."""


def check_can_draw(path: Path) -> None:
    """Call it before measuring, so that no measurement is lost."""
    if path.suffix.lower() not in _FORMATS:
        raise SetupError(f"cannot plot to {str(path)!r}; end the name with one of {', '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise SetupError(f"cannot plot to {str(path)!r}; make its folder first")
    if find_spec("matplotlib") is None:
        raise SetupError("plotting needs matplotlib; install kvhal with its `plot` extra")


def draw(path: Path, title: str, panels: Sequence[Panel]) -> None:
    check_can_draw(path)
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    columns = 2 if len(panels) > 1 else 1
    rows = max(math.ceil(len(panels) / columns), 1)
    row_inches = 0.9 + 0.25 * max((len(panel.bars) for panel in panels), default=0)
    with rc_context(_STYLE):
        figure = Figure(figsize=(5.5 * columns, 0.4 + rows * row_inches), layout="constrained")
        figure.suptitle(textwrap.fill(title, 60 * columns))
        for number, panel in enumerate(panels, start=1):
            _draw_panel(figure.add_subplot(rows, columns, number), panel)
        try:
            figure.savefig(path, dpi=110)
        except OSError as error:
            raise SetupError(f"cannot plot to {str(path)!r} ({error.strerror}); give another path") from None


def _draw_panel(axes: Any, panel: Panel) -> None:
    spreads = list(panel.bars.values())
    ours = [label for label in panel.bars if label.startswith("kvhal")] or list(panel.bars)
    bars = axes.barh(
        list(panel.bars),
        [spread.median for spread in spreads],
        xerr=[[s.median - s.low for s in spreads], [s.high - s.median for s in spreads]],
        color=[_OURS if label in ours else _OTHERS for label in panel.bars],
        error_kw={"elinewidth": 0.8, "capsize": 2},
    )
    figures = [f"{s.median:,.0f}" if abs(s.median) >= 100 else f"{s.median:.3g}" for s in spreads]
    axes.bar_label(bars, figures, padding=3)
    axes.set_title(panel.title, loc="left", fontsize=9, fontweight="bold")
    axes.set_xlabel(panel.unit)
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
