"""Exports a trained model as a folder that sherpa-onnx loads."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx

from asr.errors import UserError
from asr.export.layouts import Layout, layout_of
from asr.families.trained import TrainedRun
from asr.features import FrontEndSettings
from asr.features.fbank import FeatureSettings
from asr.files import make_folder
from asr.processes import deferred_stop
from asr.progress import note, warn
from asr.runs.used_checkpoint import UsedCheckpoint
from asr.settings.overrides import parse_overrides
from asr.text.symbols import write_symbols
from asr.text.transducer_lang import Lang

_TOKENS = "tokens.txt"
_OVERRIDES = ("decode.checkpoint", "decode.averaged", "features.digital_silence", "device")


def export(exp_dir: Path, out_dir: Path, overrides: Sequence[str] = ()) -> str:
    """Write the ONNX files and tokens.txt into `out_dir`, and return the Python code that loads them."""
    for override in parse_overrides(overrides):
        if override.key not in _OVERRIDES:
            raise UserError(
                f"'{override}' does not change an export: only decode.checkpoint, decode.averaged and "
                "features.digital_silence do"
            )
    run = TrainedRun(exp_dir, [*overrides, "device=cpu"])
    settings = run.settings
    if run.family.export_obstacle:
        raise _refusal(exp_dir, [run.family.export_obstacle])
    lang, model, checkpoint = run.load()
    note(f"using the checkpoint {checkpoint}")
    layout = layout_of(model, settings)
    if not isinstance(lang, Lang) or layout is None:
        reason = f"it is {run.family.description}, and only asr's own transducer and CTC model have an export"
        raise _refusal(exp_dir, [reason])
    obstacles = layout.obstacles() + _feature_obstacles(settings.features)
    if obstacles:
        raise _refusal(exp_dir, obstacles)
    if not all(weights.isfinite().all() for weights in model.state_dict().values()):
        raise UserError(f"the weights in {exp_dir} are not finite: training diverged. Train with a lower optim.lr.")
    files = [*layout.graphs.values(), _TOKENS]
    _check_room(out_dir, files)
    with _staged_in(out_dir, files) as scratch:
        difference = layout.write_and_check(_metadata(checkpoint), scratch)
        write_symbols(scratch / _TOKENS, lang.units.symbols)
    note(f"wrote {', '.join(files)} to {out_dir}")
    note(f"onnxruntime agrees with torch within {difference:.1g} of the largest value, on clips of 0.01 to 30 s")
    for caveat in layout.caveats(lang.units.symbols) + _caveats(run):
        warn(caveat)
    return _loading_code(layout, settings.features, out_dir)


@contextmanager
def _staged_in(out_dir: Path, files: list[str]) -> Iterator[Path]:
    """Yield a scratch folder, whose `files` move to `out_dir` once the block has succeeded.

    After a failure or a stop signal, all is as it was before: even the folders that were made are gone.
    """
    new_folders = [folder for folder in (out_dir, *out_dir.parents) if not folder.exists()]
    try:
        make_folder(out_dir, "OUT_DIR")
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out_dir) as name:
            yield Path(name)
            with deferred_stop():  # a stop in between would mix the files of two exports
                for file in files:
                    Path(name, file).replace(out_dir / file)
    finally:
        for folder in new_folders:
            with suppress(OSError):  # which keeps a folder that is not empty
                folder.rmdir()


def _metadata(checkpoint: UsedCheckpoint) -> dict[str, str]:
    """Return what each ONNX file records of the weights in it."""
    return {
        "checkpoint": checkpoint.path.name,
        "checkpoint_sha256": checkpoint.sha256,
        "checkpoint_steps": ",".join(map(str, checkpoint.steps)) or "unknown",
        "checkpoint_averaged": "true" if checkpoint.averaged else "false",
    }


def _feature_obstacles(features: FrontEndSettings) -> list[str]:
    theirs = FeatureSettings()
    if type(features) is not FeatureSettings:
        return [f"its front end is {type(features).__name__}, and sherpa-onnx computes Kaldi's filter bank"]
    if features.kind != theirs.kind:
        return [f"it takes features.kind={features.kind}, and sherpa-onnx computes Kaldi's filter bank"]
    # sherpa-onnx states its highest frequency as an offset from half the sample rate.
    offset = features.high_freq - features.sample_rate / 2 if features.high_freq > 0 else features.high_freq
    if (features.low_freq, offset) != (theirs.low_freq, theirs.high_freq):
        return [
            f"sherpa-onnx's mel filters are those of features.low_freq={theirs.low_freq:g} and features.high_freq="
            f"{theirs.high_freq:g}, not {features.low_freq:g} and {features.high_freq:g}"
        ]
    return []


def _refusal(exp_dir: Path, reasons: list[str]) -> UserError:
    return UserError(
        f"sherpa-onnx cannot run the model in {exp_dir}: {'; '.join(reasons)}. Use it through `asr transcribe` "
        "or asr.Recognizer, or train a stateless transducer such as custom/rnnt's."
    )


def _check_room(out_dir: Path, files: list[str]) -> None:
    """Refuse to replace any file that no earlier export of the same layout wrote. The first file is a graph."""
    taken = [file for file in files if (out_dir / file).exists()]
    if not taken:
        return
    try:
        facts = onnx.load(out_dir / files[0], load_external_data=False).metadata_props
    except Exception:  # missing, or no ONNX file
        facts = []
    if not any(fact.value.startswith("written by asr") for fact in facts):
        raise UserError(
            f"{out_dir} holds {taken[0]}, which `asr export` did not write for a model of this kind. "
            "Name another folder."
        )


def _caveats(run: TrainedRun) -> list[str]:
    caveats = []
    if run.settings.features.trim_db:
        caveats.append("the model was trained with features.trim_db, and sherpa-onnx trims no silence: do it before")
    if run.family.uses_lm():
        caveats.append("the language model is not part of the export, so expect the error rates of decoding without it")
    return caveats


def _loading_code(layout: Layout, features: FrontEndSettings, out_dir: Path) -> str:
    files = layout.graphs | {"tokens": _TOKENS}
    arguments: dict[str, object] = {key: os.fspath(out_dir / file) for key, file in files.items()}
    arguments |= {"sample_rate": features.sample_rate, "feature_dim": features.dimension}
    arguments |= layout.loader_arguments()
    listed = "".join(f"    {key}={value!r},\n" for key, value in arguments.items())
    return f"import sherpa_onnx\n\nrecognizer = sherpa_onnx.OfflineRecognizer.{layout.loader}(\n{listed})\n"
