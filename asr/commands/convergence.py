"""`asr convergence` records how many samples runs need to reach a WER, and checks later runs against that."""

import math
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from asr.errors import UserError, check_range, some
from asr.files import make_folder
from asr.progress import note
from asr.studies.records import MLPERF, POLICIES, Point, Record, load_record
from asr.studies.text_tables import Table, as_text, printable

if TYPE_CHECKING:
    from asr.studies.groups import Group

_OPTIONS = {  # the options that each action takes
    "record": {"target_wer", "out"},
    "check": {"record", "epochs", "batch", "last_batch"},
    "show": {"record", "runs"},
}
_MEANING = {
    "too slow": "Too slow is a regression: something makes these runs learn less from each sample.",
    "too fast": "Too fast is suspicious: look for dev data in training, or for samples that are not counted.",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = (
        "asr convergence record DIR... --out FILE [--target-wer WER]\n"
        "       asr convergence check DIR... [--record RECORD]\n"
        "       asr convergence check --record RECORD --epochs E,E,... --batch B [--last-batch POLICY]\n"
        "       asr convergence show --record RECORD [--runs N]"
    )
    parser.add_argument("action", choices=list(_OPTIONS))
    parser.add_argument("folders", nargs="*", metavar="DIR", help="run folders, or folders above them")
    parser.add_argument("--out", metavar="FILE", help="where to write the record")
    parser.add_argument(
        "--target-wer",
        type=float,
        metavar="WER",
        help="the dev WER to reach, in percent; by default the runs' train.stop_wer",
    )
    parser.add_argument(
        "--record", help=f"a record's file, or demo or {MLPERF}; by default the record of the runs' recipe"
    )
    parser.add_argument(
        "--epochs",
        metavar="E,E,...",
        help="the epochs that runs made elsewhere needed; inf for one that missed the target",
    )
    parser.add_argument("--batch", type=float, metavar="B", help="the batch size of those runs, in utterances")
    parser.add_argument(
        "--last-batch", choices=POLICIES, help="what those runs did with a partial last batch; by default keep"
    )
    parser.add_argument(
        "--runs",
        type=int,
        metavar="N",
        help="show the limits for N new runs; by default half as many as the record has",
    )


def main(options: Namespace) -> int:
    for name in sorted(set().union(*_OPTIONS.values()) - _OPTIONS[options.action]):
        if getattr(options, name) is not None:
            raise UserError(f"`asr convergence {options.action}` does not take --{name.replace('_', '-')}")
    return {"record": _record, "check": _check, "show": _show}[options.action](options)


def _groups(options: Namespace) -> "list[Group]":
    from asr.studies.measuring import read_groups

    return read_groups([Path(folder).expanduser() for folder in options.folders])


def _record(options: Namespace) -> int:
    from asr.studies.measuring import make_record

    out = Path(options.out or ".").expanduser()
    if not options.folders or out.is_dir():
        raise UserError("name the run folders and the file to write: asr convergence record DIR... --out FILE")
    check_range("--target-wer", options.target_wer, 0)
    record = make_record(_groups(options), options.target_wer)
    make_folder(out.parent, "--out")
    record.save(out)
    _print_record(record, None)
    note(f"wrote {out}")
    return 0


def _show(options: Namespace) -> int:
    names = [*options.folders, options.record] if options.record else options.folders
    if len(names) != 1:
        raise UserError("name one record: asr convergence show --record RECORD")
    check_range("--runs", options.runs, 1, 10**6)
    _print_record(load_record(names[0]), options.runs)
    return 0


def _print_record(record: Record, runs: int | None) -> None:
    from asr.studies.convergence import Expectation, pruned

    rows = []
    kept = pruned(record.points)
    for point in record.points:
        expected = Expectation.of(point)
        count = runs or len(point.samples) // 2
        epochs = [f"{samples / point.samples_per_epoch:.2f}" for samples in (expected.mean, *expected.accepted(count))]
        batch = f"{point.batch:g}" + (f" ({point.batch_seconds:g} s)" if point.batch_seconds else "")
        recorded = str(len(point.samples)) + (" (1 missed)" if math.inf in point.samples else "")
        sizes = f"{point.samples_per_epoch:,}", recorded, f"{expected.mean:,.0f}"
        rows.append([batch, point.last_batch, *sizes, *epochs, str(count), "" if point in kept else "pruned"])
    header = ["Batch", "Last batch", "Samples per epoch", "Runs", "Mean samples", "Mean epochs", "Lowest accepted"]
    print(f"{printable(str(record.recipe))}, to a dev WER of {record.target_wer:g}%\n")
    print(as_text(Table([*header, "Highest accepted", "For runs", ""], rows, text_columns=2, last_is_text=True)))


def _check(options: Namespace) -> int:
    from asr.studies.convergence import NO_POINT, PASSES, check

    record, points = _from_runs(options) if options.folders else _from_epochs(options)
    rows = []
    verdicts = []
    for label, point in points.items():
        found = check(record, point)
        if found.verdict == NO_POINT:
            batches = ", ".join(f"{each.batch:g}" for each in record.points)
            raise UserError(f"the record has no point for a batch of {point.batch:g}, only for {batches}. Record one.")
        each = " ".join(_format_number(samples / point.samples_per_epoch, ".4g") for samples in point.samples)
        limits = [
            samples and samples / point.samples_per_epoch for samples in (found.mean, found.lowest, found.highest)
        ]
        figures = _format_number(found.mean, ",.0f"), *(_format_number(epochs, ".2f") for epochs in limits)
        rows.append([label, each, f"{point.batch:g}", *figures, found.verdict])
        verdicts.append(found.verdict)
    header = ["Runs", "Epochs of each", "Batch", "Mean samples", "Mean epochs", "Lowest accepted", "Highest accepted"]
    print(f"To a dev WER of {record.target_wer:g}%, against the record of {printable(str(record.recipe))}\n")
    print(as_text(Table([*header, "Verdict"], rows, text_columns=2, last_is_text=True)))
    for verdict in _MEANING.keys() & verdicts:
        note(_MEANING[verdict])
    return 0 if set(verdicts) == {PASSES} else 1


def _format_number(value: float | None, form: str) -> str:
    if value is None:
        return "none"
    return "never" if value == math.inf else format(value, form)


def _from_runs(options: Namespace) -> tuple[Record, dict[str, Point]]:
    from asr.studies.measuring import corpus_of, measure

    if options.epochs or options.batch or options.last_batch:
        raise UserError("--epochs, --batch and --last-batch describe runs made elsewhere. Give them or run folders.")
    groups = _groups(options)
    recipe = str(groups[0].runs[0].settings.get("recipe"))
    record = load_record(options.record or (MLPERF if recipe.startswith("librispeech/rnnt") else recipe))
    points = {}
    for group in groups:
        if not record.corpus.items() <= corpus_of(group.runs[0]).items():
            needed = " ".join(f"{key}={value}" for key, value in record.corpus.items())
            raise UserError(f"{group.runs[0].path} has other data than the record, which is for {needed}")
        point = measure(group, record.target_wer)
        points[group.label] = point
        recorded = record.nearest(point.batch).settings
        changed = [
            f"{key}={value} (was {recorded[key]})"
            for key, value in point.settings.items()
            if key in recorded and recorded[key] != value
        ]
        if changed:
            note(printable(f"{group.label} differs from the record in {some(changed, 8)}"))
    return record, points


def _from_epochs(options: Namespace) -> tuple[Record, dict[str, Point]]:
    if not options.record or not options.epochs or options.batch is None:
        raise UserError("name run folders, or give --record, --epochs and --batch")
    check_range("--batch", options.batch, 1)
    try:
        epochs = [float(each) for each in options.epochs.split(",")]
    except ValueError:
        epochs = [math.nan]
    if not all(each > 0 for each in epochs):
        raise UserError(f"--epochs {options.epochs}: give a number above 0 for each run, such as 44,41,inf")
    record = load_record(options.record)
    policy = options.last_batch or "keep"
    size = record.samples_per_epoch(options.batch, policy)
    interval = record.nearest(options.batch).validate_epochs
    return record, {"given": Point(options.batch, None, policy, size, interval, [size * each for each in epochs])}
