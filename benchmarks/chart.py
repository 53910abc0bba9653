"""The chart in docs/performance.md."""

from pathlib import Path

from timing import Row

_COLOURS = {"fused": "#0b5fa5", "unfused": "#7db4e0", "PyTorch": "#d9772b", "TensorFlow": "#8a8a8a"}


def draw(rows: list[Row], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if "fused" in row]
    figure = Figure(figsize=(2 + 1.4 * len(rows), 3.2), layout="constrained")
    figure.suptitle(f"Lookup, backward and FTRL, in ms (shorter is faster)\n{machine}", fontsize=9)
    for axes, row in zip(figure.subplots(1, len(rows), squeeze=False)[0], rows, strict=True):
        for name, colour in _COLOURS.items():
            if name in row:
                bars = axes.bar(name, row[name], color=colour, label=name)
                axes.bar_label(bars, fmt="{:.3g}", fontsize=7)
        axes.set(xticks=[], yticks=[], xlabel=str(row["workload"]))
        axes.spines[["top", "left", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    figure.savefig(path, dpi=110)
