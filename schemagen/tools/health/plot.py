"""Draws a run's modules against its steps, with its metrics above."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from schemagen.errors import UsageError, how_to_install
from schemagen.tools.health.rules import HealthFinding
from schemagen.tools.health.series import Module

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_METRICS = 4
_COLOURS = {"jumped": "darkorange", "diverged": "black"}  # The rules that happen at one step.


def require_plot_format(file: str) -> None:
    """Raises UsageError unless matplotlib is installed and can write this kind of file."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise UsageError(f"--plot needs matplotlib. {how_to_install('plot')}") from None
    if file.lower().rpartition(".")[2] not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"--plot takes a file such as health.png, .svg or .pdf, not {file!r}.")


def draw(
    file: str,
    title: str,
    steps: Sequence[int],
    modules: Sequence[Module],
    metrics: Mapping[int, Mapping[str, float]],
    findings: Sequence[HealthFinding],
) -> None:
    """Writes the plot. `metrics` are by step, and the first few names among them are drawn."""
    import matplotlib
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for row in metrics.values() for name in row))[:_MAX_METRICS]
    heights = [1.3] * len(names) + [max(1.5, 0.25 * len(modules))]
    with matplotlib.rc_context({"text.parse_math": False}):  # A `$` in a name is only text.
        figure = Figure(figsize=(10, sum(heights) + 1), layout="constrained")
        grid = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)
        panels = list(grid[:, 0])
        for panel, name in zip(panels, names, strict=False):
            _draw_metric(panel, name, {step: x[name] for step, x in metrics.items() if name in x})
        _draw_modules(figure, panels[-1], steps, modules)
        _mark(panels, findings)
        figure.suptitle(title)
        figure.savefig(file, dpi=110)


def _draw_metric(panel: "Axes", name: str, by_step: Mapping[int, float]) -> None:
    steps = sorted(by_step)
    values = np.array([by_step[step] for step in steps], float)
    panel.plot(steps, values, marker="." if len(steps) < 100 else None)
    panel.set_ylabel(name)
    finite = values[np.isfinite(values)]
    if finite.size and 0 < 100 * finite.min() < finite.max():
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter("{x:g}")


def _draw_modules(
    figure: "Figure", panel: "Axes", steps: Sequence[int], modules: Sequence[Module]
) -> None:
    """Colours each module by its rms, as a multiple of its first rms above zero."""
    from matplotlib import colormaps, colors

    growth = np.full((len(modules), len(steps)), np.nan)
    for row, module in zip(growth, modules, strict=True):
        is_known = (module.rms > 0) & ~module.has_diverged
        row[is_known] = module.rms[is_known] / module.rms[is_known.argmax()]
    spread = float(np.clip(np.max(growth, where=growth > 0, initial=0), 10, 1000))
    mesh = panel.pcolormesh(
        steps,
        range(len(modules)),
        growth,
        shading="nearest",
        cmap=colormaps["RdBu_r"].with_extremes(bad="grey"),
        norm=colors.LogNorm(1 / spread, spread),
    )
    panel.set_yticks(range(len(modules)), [module.name for module in modules])
    panel.invert_yaxis()
    panel.set_xlabel("step (grey: zero, absent or NaN)")
    bar = figure.colorbar(mesh, ax=panel, label="rms / first rms", format="{x:g}")
    bar.minorticks_off()


def _mark(panels: Sequence["Axes"], findings: Sequence[HealthFinding]) -> None:
    timed = [finding for finding in findings if finding.rule in _COLOURS]
    for finding in timed:
        label = f"{finding.rule} at step {finding.step}"
        for panel in panels:
            panel.axvline(finding.step, color=_COLOURS[finding.rule], linestyle="--", label=label)
    if timed:
        panels[0].legend(loc="upper left")
