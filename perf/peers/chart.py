"""The README's chart: one panel of bars per recipe."""

from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure

from perf.peers.recipes import RECIPES
from threadloader.tools.bench.compare import THREADLOADER, Result
from threadloader.tools.bench.rounds import median_ratio

_OURS, _PEER = "#1f6feb", "#afb8c1"


def draw_chart(
    results: dict[str, dict[str, Result]], baseline: str, caption: str, path: Path
) -> None:
    figure = Figure(figsize=(4.4 * len(results) + 1, 3.8), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True, squeeze=False)[0]
    fastest = max(median(result.rates) for row in results.values() for result in row.values())
    for panel, (recipe, row) in zip(panels, results.items(), strict=True):
        _draw_panel(panel, row, baseline)
        panel.set_title(f"{recipe}: {RECIPES[recipe]}", loc="left", fontsize=10)
        panel.set_xlim(0, fastest * 1.35)  # Room for the longest bar's label.
    panels[0].invert_yaxis()
    figure.supxlabel(caption, fontsize=9, color="#57606a")
    # Fixed ids and no date, so that the file changes only when the figures do.
    with rc_context({"svg.hashsalt": "threadloader"}):
        figure.savefig(path, dpi=150, metadata={"Date": None})


def _draw_panel(panel, results: dict[str, Result], baseline: str) -> None:
    rates = [median(result.rates) for result in results.values()]
    gains = [median_ratio(result.rates, results[baseline].rates) for result in results.values()]
    colours = [_OURS if name.startswith(THREADLOADER.name) else _PEER for name in results]
    bars = panel.barh(list(results), rates, color=colours, height=0.7)
    labels = [f"{rate:,.0f}  ({gain:.1f}×)" for rate, gain in zip(rates, gains, strict=True)]
    panel.bar_label(bars, labels, padding=4, fontsize=9)
    panel.set_xticks([])
    panel.tick_params(length=0)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
