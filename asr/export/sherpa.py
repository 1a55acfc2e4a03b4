"""A trained run as a folder that sherpa-onnx loads."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx

from asr.errors import UserError
from asr.export.check import check_graphs
from asr.export.onnx_graphs import write_graphs
from asr.features.fbank import FeatureSettings
from asr.files import make_folder, write_text
from asr.models.transducer import StatelessPredictor, Transducer
from asr.progress import note, warn
from asr.settings import Settings
from asr.stages.trained_run import TrainedRun

FILES = {"encoder": "encoder.onnx", "decoder": "decoder.onnx", "joiner": "joiner.onnx", "tokens": "tokens.txt"}
_OVERRIDES = ("decode.checkpoint", "decode.averaged", "device")


def export(exp_dir: Path, out_dir: Path, overrides: Sequence[str] = ()) -> str:
    """Returns the Python code that loads the export."""
    if foreign := [each for each in overrides if each.partition("=")[0] not in _OVERRIDES]:
        raise UserError(f"'{foreign[0]}' does not change an export: only decode.checkpoint and decode.averaged do")
    run = TrainedRun.open(exp_dir, [*overrides, "device=cpu"])
    settings = run.context.settings
    if settings.family == "chain":
        _refuse(exp_dir, ["it is a chain model, whose outputs are pdfs for an HMM's graph and not tokens"])
    lang, model = run.load()
    _refuse(exp_dir, _obstacles(settings, model))
    if not all(weights.isfinite().all() for weights in model.state_dict().values()):
        raise UserError(f"the weights in {exp_dir} are not finite: training diverged. Train with a lower optim.lr.")
    _check_room(out_dir)
    features, existed = settings.features, out_dir.exists()
    make_folder(out_dir, "OUT_DIR")
    try:
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out_dir) as name:
            scratch = Path(name)
            write_graphs(model, features.sample_rate, features.num_mel_bins, scratch)
            write_text(scratch / "tokens.txt", "".join(f"{each} {n}\n" for n, each in enumerate(lang.units.symbols)))
            difference = check_graphs(model, features.num_mel_bins, scratch)
            for file in FILES.values():
                (scratch / file).replace(out_dir / file)
    finally:
        if not existed and not any(out_dir.iterdir()):
            out_dir.rmdir()
    note(f"wrote {', '.join(FILES.values())} to {out_dir}")
    note(f"onnxruntime agrees with torch within {difference:.1g} of the largest value, on clips of 0.01 to 30 s")
    for caveat in _caveats(settings):
        warn(caveat)
    return _loading_code(settings, out_dir)


def _obstacles(settings: Settings, model: Transducer) -> list[str]:
    features, theirs = settings.features, FeatureSettings()
    reasons = []
    if not isinstance(model.predictor, StatelessPredictor):
        reasons.append("its predictor has a state, as an LSTM does, and sherpa-onnx passes on only the last tokens")
    if not model.joint.monotonic:
        reasons.append(
            "it may emit several tokens in a frame (model.monotonic=false), and sherpa-onnx would drop all but one"
        )
    if features.kind != theirs.kind:
        reasons.append(f"it takes features.kind={features.kind}, and sherpa-onnx computes Kaldi's filter bank")
    top = features.high_freq - features.sample_rate / 2 * (features.high_freq > 0)
    if features.kind == theirs.kind and (features.low_freq, top) != (theirs.low_freq, theirs.high_freq):
        reasons.append(
            f"sherpa-onnx's mel filters are those of features.low_freq={theirs.low_freq:g} and features.high_freq="
            f"{theirs.high_freq:g}, not {features.low_freq:g} and {features.high_freq:g}"
        )
    return reasons


def _refuse(exp_dir: Path, reasons: list[str]) -> None:
    if reasons:
        raise UserError(
            f"sherpa-onnx cannot run the model in {exp_dir}: {'; '.join(reasons)}. Use it through `asr transcribe` "
            "or asr.Recognizer, or train a stateless transducer such as custom/rnnt's."
        )


def _check_room(out_dir: Path) -> None:
    """Only an earlier export may be replaced."""
    if not (taken := [file for file in FILES.values() if (out_dir / file).exists()]):
        return
    try:
        facts = onnx.load(out_dir / FILES["encoder"], load_external_data=False).metadata_props
    except Exception:  # missing, or no ONNX file
        facts = []
    if not any(fact.value.startswith("written by asr") for fact in facts):
        raise UserError(f"{out_dir} holds {taken[0]}, which `asr export` did not write. Name another folder.")


def _caveats(settings: Settings) -> list[str]:
    caveats = []
    if (factor := getattr(settings.model, "subsampling", 4)) != 4:
        caveats.append(f"sherpa-onnx takes a frame for 40 ms, so multiply its timestamps by {factor / 4:g}")
    if settings.features.trim_db:
        caveats.append("the model was trained with features.trim_db, and sherpa-onnx trims no silence: do it before")
    if settings.lm.arpa and settings.decode.method == "beam":
        caveats.append("lm.arpa is not part of the export, so expect the error rates of decoding without it")
    return caveats


def _loading_code(settings: Settings, out_dir: Path) -> str:
    arguments: dict[str, object] = {key: os.fspath(out_dir / file) for key, file in FILES.items()}
    arguments |= {"sample_rate": settings.features.sample_rate, "feature_dim": settings.features.num_mel_bins}
    if settings.decode.blank_penalty:
        arguments["blank_penalty"] = settings.decode.blank_penalty
    listed = "".join(f"    {key}={value!r},\n" for key, value in arguments.items())
    return f"import sherpa_onnx\n\nrecognizer = sherpa_onnx.OfflineRecognizer.from_transducer(\n{listed})\n"
