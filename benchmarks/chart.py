"""Draws what `compare.py --json` wrote: chart.py RESULTS.json CHART.png"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def main(source, target):
    results = json.loads(Path(source).read_text())
    figure, panels = plt.subplots(-(-len(results) // 3), 3, figsize=(11, 4.6), layout="constrained")
    for panel, (workload, contenders) in zip(panels.flat, results.items(), strict=False):
        shown = {
            n: 1000 * c["round_s"] for n, c in contenders.items() if not n.startswith("covey ")
        }
        names = sorted(shown, key=shown.get, reverse=True)
        colours = ["#1f6f8b" if name == "covey" else "#b8bfc6" for name in names]
        bars = panel.barh(names, [shown[name] for name in names], color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set(title=workload, xticks=[], xlim=(0, 1.2 * max(shown.values())))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Milliseconds a round on 2 cores (shorter is better)")
    figure.savefig(target, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
