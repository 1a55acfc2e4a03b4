"""Prints the end of a sweep: a table of its runs, the best of them, and what went wrong."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from asr.errors import UserError, some
from asr.progress import note
from asr.runs import RunFolder
from asr.settings import Settings
from asr.studies.text_tables import Table, as_text, printable
from asr.sweep.jobs import Outcome

Ended = tuple[Settings, Outcome]


def dev_error_rate(settings: Settings, outcome: Outcome, metric: str) -> float | None:
    """Return a run's "wer" or "cer" on dev, or None if the run has not been scored."""
    results = RunFolder.of(settings).read_results() if outcome.is_good else {}
    return float(results["dev"][metric]) if "dev" in results else None


def report(runs: Sequence[Ended], root: Path) -> None:
    """Print the table and the closing notes. Raises `UserError` if all runs were refused for one reason."""
    outcomes = {outcome for _, outcome in runs}
    if len(outcomes) == 1 and runs[0][1].status == "refused":
        raise UserError(runs[0][1].message)
    metric = "cer" if all(settings.decode.choose_by == "cer" for settings, _ in runs) else "wer"
    metrics = list(dict.fromkeys(["wer", metric]))
    columns = [(name, each) for each in metrics for name in ("dev", "test")]
    rows = []
    for settings, outcome in runs:
        folder = RunFolder.of(settings)
        results = folder.read_results() if outcome.is_good else {}
        error_rates = [f"{results[name][each]:.2f}" if name in results else "" for name, each in columns]
        rows.append([str(folder.path), outcome.status, *error_rates])
    titles = [f"{name.capitalize()} {each.upper()}" for name, each in columns]
    print(as_text(Table(["Run", "Status", *titles], rows, text_columns=2)))
    _tell_of_failures(runs)
    rates = {RunFolder.of(settings).path.name: dev_error_rate(settings, outcome, metric) for settings, outcome in runs}
    scored = {name: rate for name, rate in rates.items() if rate is not None}
    if len(scored) > 1:
        note(printable(describe_lowest(scored, metric)))
    if scored:
        note(f"compare them with: asr compare {shlex.quote(str(root))} --out report")


def describe_lowest(error_rates: dict[str, float], metric: str) -> str:
    """Name the run with the lowest dev error rate, or all runs that share it."""
    lowest = min(error_rates.values())
    names = [name for name, rate in error_rates.items() if rate == lowest]
    figure = f"dev {metric.upper()}, {lowest:.2f}%"
    if len(names) == 1:
        return f"{names[0]} has the lowest {figure}"
    if len(names) == len(error_rates):
        return f"a tie: all {len(names)} scored runs have the same {figure}"
    return f"a tie: {' and '.join(names)} share the lowest {figure}"


def _tell_of_failures(runs: Sequence[Ended]) -> None:
    failures: dict[str, list[str]] = {}  # the names of the runs that ended with each message
    for settings, outcome in runs:
        if not outcome.is_good:
            failures.setdefault(outcome.message, []).append(RunFolder.of(settings).path.name)
    for message, names in failures.items():
        note(f"{some(names, 3)}: {message}")
    if failures:
        count = sum(map(len, failures.values()))
        note(f"{count} of {len(runs)} runs did not finish. The same command tries again.")
    if any(outcome.status == "diverged" for _, outcome in runs):
        note("A run that diverged is tried again only once its folder is removed.")
