"""The chart of accuracy against seconds."""

from pathlib import Path

from matplotlib.figure import Figure

_INKNET_COLOR, _BASELINE_COLOR = "#0072B2", "#D55E00"


def draw_chart(points: dict[str, tuple[float, float]], path: Path) -> None:
    """Plot `points`, a map from name to (training seconds, accuracy), and save it to `path`."""
    figure = Figure(figsize=(7.2, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, (seconds, score) in points.items():
        is_inknet = name.startswith("inknet")
        color, marker = (_INKNET_COLOR, "o") if is_inknet else (_BASELINE_COLOR, "s")
        axes.plot(seconds, 100 * score, marker, color=color, markersize=8)
        axes.annotate(
            name,
            (seconds, 100 * score),
            (0, 8),
            textcoords="offset points",
            ha="center",
            color=color,
        )
    axes.set(
        xscale="log", xlabel="seconds of training on two CPU cores", ylabel="MNIST test accuracy, %"
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(0.12, 0.15)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
