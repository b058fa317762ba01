"""The `health` command, which prints a run's findings and a timeline for each module."""

from argparse import Namespace
from collections.abc import Sequence

import numpy as np

from schemagen.checkpoint.step_info import list_steps
from schemagen.cli import CLEAN, FINDINGS
from schemagen.cli.common import print_json, table
from schemagen.errors import UsageError, count, printable
from schemagen.storage.run import Run
from schemagen.tools.health import plot
from schemagen.tools.health.rules import HealthFinding, check_health
from schemagen.tools.health.series import Module, modules_of, series_of
from schemagen.tools.statistics import read_timeline

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 32  # The characters of a timeline.
_PATHS_SHOWN = 4


def run_health(arguments: Namespace) -> int:
    """Prints what is wrong with a run, and returns FINDINGS if anything is."""
    if arguments.plot is not None:
        plot.require_plot_format(arguments.plot)
    run = Run(arguments.run)
    timeline = read_timeline(run)
    series = series_of(timeline)
    if not series.rows.size:
        raise UsageError(f"{run.place} has no floating leaf whose statistics can be read.")
    findings = check_health(timeline, series, arguments.run)
    modules = modules_of(series)
    steps = series.steps.tolist()

    if arguments.format == "json":
        rows = {x.name: {"rms": x.rms.tolist(), "max_abs": x.max_abs.tolist()} for x in modules}
        print_json({"findings": [x._asdict() for x in findings], "steps": steps, "modules": rows})
    else:
        for line in [*_describe(findings), *_timelines(steps, modules, findings)]:
            print(printable(line))
    if arguments.plot is not None:
        metrics = {save.step: save.metrics for save in timeline.saves}
        metrics |= {info.step: info.metrics for info in list_steps(run) if info.step in metrics}
        plot.draw(arguments.plot, arguments.run, steps, modules, metrics, findings)
    return FINDINGS if findings else CLEAN


def _describe(findings: Sequence[HealthFinding]) -> list[str]:
    if not findings:
        return ["There are no findings.", ""]
    lines = []
    for finding in findings:
        lines.append(f"{finding.rule} at step {finding.step}: {finding.message}")
        lines += [f"    {path}" for path in finding.paths[:_PATHS_SHOWN]]
        if len(finding.paths) > _PATHS_SHOWN:
            lines.append(f"    and {len(finding.paths) - _PATHS_SHOWN:,} more")
        lines += [f"  {finding.advice}", ""]
    return lines


def _timelines(
    steps: Sequence[int], modules: Sequence[Module], findings: Sequence[HealthFinding]
) -> list[str]:
    span = f"rms in {count(len(steps), 'save')}, steps {steps[0]} to {steps[-1]}"
    rows = [["Module", span, "First", "Last", "max_abs", ""]]
    for module in modules:
        own = set(module.paths)
        rules = dict.fromkeys(x.rule for x in findings if not own.isdisjoint(x.paths))
        known = module.rms[~np.isnan(module.rms)]
        ends = [f"{known[0]:.3g}", f"{known[-1]:.3g}"] if known.size else ["", ""]
        largest = f"{module.max_abs[-1]:.3g}"
        rows.append([module.name, _sparkline(module), *ends, largest, ", ".join(rules)])
    return table(rows)


def _sparkline(module: Module) -> str:
    """Draws a module's rms on a logarithmic scale that spans a factor of two at least.

    Each character shows the highest of its saves. `!` is NaN or a new infinity.
    """
    logs = np.log2(module.rms, where=module.rms > 0, out=np.full(len(module.rms), -np.inf))
    lowest = logs.min(where=np.isfinite(logs), initial=np.inf)
    spread = max(logs.max() - lowest, 1)
    characters = []
    for saves in np.array_split(np.arange(len(logs)), min(_WIDTH, len(logs))):
        if module.has_diverged[saves].any():
            characters.append("!")
        elif np.isnan(module.rms[saves]).all():
            characters.append(" ")
        else:
            height = max((logs[saves].max() - lowest) / spread, 0)
            characters.append(_BARS[round(height * (len(_BARS) - 1))])
    return "".join(characters)
