"""The figures of `evaluate` and `drift`."""

from pathlib import Path
from typing import Any

from ..errors import PolarError
from ..extras import extra

_FORMATS = (".png", ".svg", ".pdf")


def check_plot(file: str | Path) -> None:
    extra("matplotlib.figure", "--plot")
    path = Path(file).expanduser()
    if path.suffix.lower() not in _FORMATS or not path.parent.is_dir():
        raise PolarError(
            f"--plot needs a {', '.join(_FORMATS)} file in a folder that exists: {file}"
        )


def kl_against_size(rows: list[dict], file: str | Path) -> None:
    figure, [axes] = _figure(1, 1)
    for row in rows:
        label = _label(row)
        axes.errorbar(row["bpw"], row["kl"], row["kl_error"], fmt="o", capsize=3, label=label)
    axes.set(xlabel="Bits per weight", ylabel="KL from the reference (nats a token)")
    axes.set_yscale("log" if all(row["kl"] > 0 for row in rows) else "linear")
    _save(figure, file)


def drift_by_block(report: dict, file: str | Path) -> None:
    panels = {
        "drift_kl": "Drift KL (nats a channel)",
        "relative_error": "Relative error",
        "ks_statistic": "Kolmogorov-Smirnov distance from normal",
        "variance": "Variance of the stream",
    }
    figure, every = _figure(2, 2)
    for axes, (key, title) in zip(every, panels.items(), strict=True):
        for row in report["models"]:
            values = [block[key] for block in row["blocks"]]
            axes.plot(range(1, len(values) + 1), values, marker=".", label=_label(row))
        axes.set(xlabel="Block", title=title)
        axes.set_yscale("log" if key in ("drift_kl", "variance") and min(values) > 0 else "linear")
    _save(figure, file)


def _figure(rows: int, columns: int) -> tuple[Any, list]:
    size = (4 + 3.5 * columns, 1.5 + 3 * rows)
    figure = extra("matplotlib.figure", "--plot").Figure(size, layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def _label(row: dict) -> str:
    """A dollar would start a formula, and a leading underscore would hide the label."""
    return " " + Path(row["model"]).name.replace("$", r"\$")


def _save(figure: Any, file: str | Path) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.3, which="both")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(Path(file).expanduser(), dpi=120)
