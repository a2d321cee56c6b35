"""Plots the results of a run: `python -m benchmarks.plots out/bench.json`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

COLOURS = {"eager": "#b8b8b8", "torch.compile": "#56b4e9", "liger-kernel": "#e69f00", "ours": "#00694c"}

TRAINER_COLOURS = {"stock": "#b8b8b8", "liger-kernel": "#e69f00", "ours": "#00694c", "ours-auto": "#5fb89a"}

Bars = dict[str, dict[str, float]]  # a case -> a contender -> its value


def _draw_bars(axes: Any, bars: Bars, label: str, form: str, colours: dict[str, str] = COLOURS) -> None:
    height = 0.84 / len(colours)
    for i, (name, colour) in enumerate(colours.items()):
        found = [(row, values[name]) for row, values in enumerate(bars.values()) if name in values]
        places = [row + (i - 1.5) * height for row, _ in found]
        drawn = axes.barh(places, [value for _, value in found], height, color=colour, label=name)
        axes.bar_label(drawn, fmt=form, padding=2, fontsize=8)
    axes.set(yticks=range(len(bars)), yticklabels=list(bars), xlabel=label, ylim=(len(bars) - 0.5, -0.5))
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)


def _save(figure: Figure, card: str, path: Path, title: str = "Forward and backward in bf16") -> None:
    figure.suptitle(f"{title}, {card}")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.savefig(path, dpi=110)


def _bars(cases: dict[str, Any], value: Any) -> Bars:
    return {
        title: {name: value(found, name) for name in COLOURS if name in found}
        for title, found in cases.items()
    }


def _draw_trainer(rows: dict[str, Any], card: str, path: Path) -> None:
    """Leaves out the contenders that failed or whose losses were wrong: they have no "ms"."""
    timed = {title: {name: f for name, f in found.items() if "ms" in f} for title, found in rows.items()}
    figure = Figure((10, 1.2 + 0.75 * len(rows)), layout="constrained")
    panels = ("ms", "milliseconds a step", "{:.0f}"), ("peak_reserved_gib", "peak GiB reserved", "{:.1f}")
    for axes, (key, label, form) in zip(figure.subplots(1, 2, sharey=True), panels):
        bars = {title: {name: f[key] for name, f in found.items()} for title, found in timed.items()}
        _draw_bars(axes, bars, label, form, TRAINER_COLOURS)
    _save(figure, card, path, "TRL's trainer at its defaults: 8 samples of mixed length, checkpointing, bf16")


def draw(figures: dict[str, Any], folder: Path) -> None:
    if figures.get("trainer"):
        _draw_trainer(figures["trainer"], figures["card"], folder / "trainer.png")
    if "models" in figures:
        figure, cases = Figure((10, 4.2), layout="constrained"), figures["models"]
        speed, memory = figure.subplots(1, 2, sharey=True)
        _draw_bars(
            speed,
            _bars(cases, lambda f, name: f["eager"]["ms"] / f[name]["ms"]),
            "speed over eager's",
            "{:.2f}",
        )
        _draw_bars(
            memory, _bars(cases, lambda f, name: f[name]["peak_gib"]), "peak GiB above the weights", "{:.1f}"
        )
        _save(figure, figures["card"], folder / "models.png")

    shares = _bars(
        {title: f for title, f in figures.get("rows", {}).items() if isinstance(f, dict)},
        lambda f, name: f[name]["share"],
    )
    for suite in ("head", "distillation", "post-training", "losses", "experts"):
        cases = {
            f"{suite}: {title}": f["contenders"]
            for title, f in figures.get(suite, {}).items()
            if "contenders" in f
        }
        shares.update(_bars(cases, lambda f, name: 1 / f[name]["over_gemms"]))
    if shares:
        figure = Figure((10, 1.2 + 0.5 * len(shares)), layout="constrained")
        axes = figure.subplots()
        axes.axvline(1, color="black", linewidth=0.6)
        _draw_bars(axes, shares, "share of the limit: a plain copy, or the bare GEMMs", "{:.0%}")
        _save(figure, figures["card"], folder / "ops.png")


if __name__ == "__main__":
    source = Path(sys.argv[1])
    draw(json.loads(source.read_text(encoding="utf-8")), source.parent)
