"""The chart in docs/performance.md."""

from pathlib import Path

from timing import Row

_COLOURS = {"stack": "#0b5fa5", "FBGEMM row-wise": "#d9772b", "FBGEMM plain": "#8a8a8a"}


def draw(rows: list[Row], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2 + 2 * len(rows), 3.2), layout="constrained")
    hardware = machine.partition(";")[0]
    figure.suptitle(f"A whole model's step, in ms (shorter is faster)\n{hardware}", fontsize=9)
    for axes, row in zip(figure.subplots(1, len(rows), squeeze=False)[0], rows, strict=True):
        for name, colour in _COLOURS.items():
            if name in row:
                bars = axes.bar(name, row[name], color=colour, label=name)
                axes.bar_label(bars, fmt="{:.3g}", fontsize=8)
        axes.set(xticks=[], yticks=[], xlabel=str(row["model"]))
        axes.spines[["top", "left", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, dpi=110)
