"""The README's chart."""

from pathlib import Path

import matplotlib.pyplot as plt

from .timing import Times

_COLOURS = {"read": "#c9c9c9", "patch": "#1f6fb2", "backend": "#1f6fb2"}


def draw(cases: dict[str, Times], caption: str, path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, row = plt.subplots(
        1,
        len(cases),
        figsize=(3.3 * len(cases), 2.7),
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for axes, (title, times) in zip(row[0], cases.items(), strict=True):
        names = list(times.rounds)
        medians = [times.quartiles_ms(name)[1] for name in names]
        bars = axes.barh(names, medians, color=[_COLOURS.get(name, "#7d7d7d") for name in names])
        axes.bar_label(bars, fmt="%.0f", padding=3)
        axes.set(
            title=title, xticks=[], xlim=(0, 1.15 * max(medians)), ylim=(len(names) - 0.5, -0.5)
        )
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(caption, fontsize=9)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
