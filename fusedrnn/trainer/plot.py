"""A picture of a run's metrics. It needs the `plot` extra."""

import io
import math
from typing import Any

import numpy as np

_MOST_POINTS, _LEGEND_ROWS = 200, 12
_PANELS = {"clipped": "clipped rows", "limited": "limited steps", "saturation": "saturation"}
_LEGEND = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "fontsize": 8, "frameon": False}


def draw(lines: list[dict[str, Any]], title: str) -> bytes:
    """A PNG of the loss, of how often each safeguard acted in each epoch, and of any saturation."""
    import matplotlib
    from matplotlib.figure import Figure  # not pyplot, which would look for a display
    from matplotlib.ticker import PercentFormatter

    train, valid = ([line for line in lines if line["split"] == split] for split in ("train", "valid"))
    panels = [kind for kind in _PANELS if any(kind in line for line in valid)]
    figure = Figure(figsize=(9, 1 + 2.2 * (1 + len(panels))), dpi=90, layout="constrained")
    top, *rest = every = figure.subplots(1 + len(panels), sharex=True, squeeze=False)[:, 0]

    parts = np.array_split(_points(train), max(1, min(len(train), _MOST_POINTS)))
    top.plot(*np.array([part.mean(0) for part in parts if len(part)]).reshape(-1, 2).T, label="train")
    top.plot(*_points(valid).T, "o-", markersize=3, label="valid")
    top.set(title=title, ylabel="loss")
    top.set_ylim(bottom=0)
    top.legend(**_LEGEND)

    for axes, kind in zip(rest, panels, strict=True):
        names = list(dict.fromkeys(name for line in valid for name in line.get(kind, ())))
        colours = matplotlib.colormaps["tab10"]
        for index, name in enumerate(names):
            shares = [line.get(kind, {}).get(name, math.nan) for line in valid]
            style = {"color": colours(index % 10), "marker": "os^x"[index // 10 % 4], "markersize": 3}
            axes.plot([line["step"] for line in valid], shares, label=name, clip_on=False, **style)
        axes.set(ylabel=_PANELS[kind], ylim=(0, max(1.05 * axes.get_ylim()[1], 0.01)))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        columns = -(-len(names) // _LEGEND_ROWS)
        axes.legend(**_LEGEND, ncols=columns)
        figure.set_figwidth(max(figure.get_figwidth(), 7.3 + 1.7 * columns))
    for axes in every:
        axes.grid(alpha=0.3)
    every[-1].set_xlabel("step")
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    return picture.getvalue()


def _points(lines: list[dict[str, Any]]) -> np.ndarray:
    """Steps and losses. One that was not finite is NaN, which leaves a gap."""
    return np.array([(line["step"], line["loss"]) for line in lines], float).reshape(-1, 2)
