"""`asr compare` tests which of several systems is better, and writes a report with plots."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from asr.errors import UserError
from asr.files import make_folder, write_json, write_text
from asr.progress import note

if TYPE_CHECKING:
    from asr.studies.comparison import Comparison
    from asr.studies.report import Report
    from asr.studies.selection import Selection


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="DIR", help="folders of runs or of `asr eval`, or above them; or files, with --ref"
    )
    parser.add_argument("--out", metavar="DIR", help="write report.html, report.md and report.json here")
    parser.add_argument(
        "--metric",
        choices=["wer", "cer"],
        help="the error rate by which learning rates are chosen and systems are judged; by default cer if the runs "
        "have decode.choose_by=cer, else wer",
    )
    parser.add_argument("--set", metavar="NAME", help="the set to compare on, such as dev or one of `asr eval`")
    parser.add_argument("--ref", metavar="FILE", help="the references of hypothesis files, in Kaldi's text format")
    parser.add_argument("--utt2spk", metavar="FILE", help="the speakers of --ref; without it utterances are resampled")


def main(options: Namespace) -> int:
    from asr.studies.comparison import Comparison
    from asr.studies.report import build_report
    from asr.studies.sections import for_terminal

    selection = _selection(options)
    comparison = Comparison(selection.systems, options.metric, selection.set_name, selection.warnings)
    report = build_report(comparison)
    if options.out:
        out = Path(options.out).expanduser()
        _write_reports(out, comparison, report)
    print(for_terminal(report))
    note(f"wrote {out / 'report.html'}, report.md and report.json" if options.out else "add --out DIR for the plots")
    return 0


def _write_reports(out: Path, comparison: "Comparison", report: "Report") -> None:
    # A notebook passes its own plotting back end to the commands that it runs. The report needs none, and matplotlib
    # refuses to be imported if that one is not installed beside it.
    os.environ.pop("MPLBACKEND", None)
    from asr.studies.page import for_browser
    from asr.studies.sections import for_markdown

    make_folder(out, "--out")
    write_json(out / "report.json", report)
    write_text(out / "report.md", for_markdown(report))
    write_text(out / "report.html", for_browser(comparison, report))


def _selection(options: Namespace) -> "Selection":
    """Read the run folders and hypothesis files that the command names, as labelled systems."""
    from asr.studies.groups import Group, System
    from asr.studies.labels import label_systems
    from asr.studies.runs import Run
    from asr.studies.scored_sets import References
    from asr.studies.selection import select

    paths = [Path(path).expanduser() for path in options.paths]
    references = References()
    files = [path for path in paths if path.exists() and not path.is_dir()]
    if files and not options.ref:
        raise UserError(f"{files[0]} is a file. Give folders of runs, or add --ref FILE to compare hypothesis files.")
    if not files and (options.ref or options.utt2spk) and all(path.exists() for path in paths):
        raise UserError("--ref and --utt2spk are for hypothesis files. Runs have their own.")
    if len(files) == len(paths) and options.set:
        raise UserError("--set chooses among the sets in folders. Hypothesis files are compared on --ref.")
    selection = select([path for path in paths if path not in files], options.set, references)
    role = "dev" if selection.set_name == "dev" else "test"
    for path in files:
        speakers = Path(options.utt2spk).expanduser() if options.utt2spk else None
        run = Run(path, sets={role: references.score(Path(options.ref).expanduser(), path, speakers)})
        name = path.name if len({file.name for file in files}) == len(set(files)) else str(path)
        selection.systems.append(System({"folder": name}, [run], groups=[Group([run])]))
    label_systems(selection.systems)
    return selection
