"""Exports a trained model as a folder that sherpa-onnx loads."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from asr.errors import UserError
from asr.export.int8 import write_int8
from asr.export.layouts import Layout, layout_of, online_obstacle
from asr.export.out_folder import FURTHER_FILES, TOKENS, staged_in
from asr.export.runtime import Float32Graph, Graph, Int8Graph
from asr.families import hotword_list
from asr.families.trained import TrainedRun
from asr.features.fbank import FeatureSettings
from asr.files import write_text
from asr.models.ctc import CtcModel
from asr.models.encoders.streaming import streaming_encoder_of
from asr.models.transducer import Transducer
from asr.ops.wide_products import fast_wide_products
from asr.progress import note, warn
from asr.runs import RunFolder
from asr.runs.used_checkpoint import UsedCheckpoint
from asr.settings.overrides import parse_overrides
from asr.text.symbols import write_symbols
from asr.text.transducer_lang import Lang

_NOTICE = "NOTICE.txt"
_OVERRIDES = ("decode.checkpoint", "decode.averaged", "encoder.chunk", "features.digital_silence", "device")


def export(exp_dir: Path, out_dir: Path, overrides: Sequence[str] = (), int8: bool = False) -> str:
    """Write the ONNX files and tokens.txt into `out_dir`, and return the Python code that loads them.

    With `int8`, each graph is also written in 8 bits, and the code loads those.
    """
    for override in parse_overrides(overrides):
        if override.key not in _OVERRIDES:
            raise UserError(
                f"'{override}' does not change an export: only decode.checkpoint, decode.averaged, encoder.chunk and "
                "features.digital_silence do"
            )
    run = TrainedRun(exp_dir, [*overrides, "device=cpu"])
    if run.family.export_obstacle:
        raise _refusal(exp_dir, run.family.export_obstacle)
    lang, model, checkpoint = run.load()
    note(f"using the checkpoint {checkpoint}")
    if not isinstance(lang, Lang) or not isinstance(model, Transducer | CtcModel):
        reason = f"it is {run.family.description}, and only asr's own transducer and CTC model have an export"
        raise _refusal(exp_dir, reason)
    features = run.settings.features
    if type(features) is not FeatureSettings:
        raise _refusal(exp_dir, f"its front end is {type(features).__name__}, and sherpa-onnx computes its own")
    if not all(weights.isfinite().all() for weights in model.state_dict().values()):
        raise UserError(f"the weights in {exp_dir} are not finite: training diverged. Train with a lower optim.lr.")
    layout = layout_of(model, run.settings, features)
    _write(layout, lang.units.symbols, checkpoint, run.folder, out_dir, int8)
    for caveat in layout.caveats(lang.units.symbols) + _caveats(run, model):
        warn(caveat)
    return _loading_code(layout, out_dir, Int8Graph if int8 else Float32Graph)


def _write(
    layout: Layout, symbols: list[str], checkpoint: UsedCheckpoint, run: RunFolder, out_dir: Path, int8: bool
) -> None:
    """Write and check all files, and say what came of it."""
    source = run.origin()
    further_files = [f"{graph}{Int8Graph.suffix}" for graph in layout.graphs] if int8 else []
    if source:
        further_files.append(_NOTICE)
    with staged_in(out_dir, layout.graphs, further_files) as scratch:
        layout.write(_metadata(checkpoint, source, further_files), scratch)
        agreement = f"within {_difference(layout, scratch, Float32Graph):.1g} of the largest value"
        if int8:
            _write_int8_graphs(layout, scratch)
            agreement += f", and in int8 within {_difference(layout, scratch, Int8Graph):.1%} on average"
        write_symbols(scratch / TOKENS, layout.tokens(symbols))
        if source:
            write_text(scratch / _NOTICE, _notice(source, run.is_imported()))
        files = sorted(path.name for path in scratch.iterdir())
    note(f"wrote {', '.join(files)} to {out_dir}")
    note(f"onnxruntime agrees with torch {agreement}, on clips of 0.01 to 30 s")


def _difference(layout: Layout, folder: Path, precision: type[Graph]) -> float:
    """Check the graphs of one precision, and return their largest difference from torch."""
    graphs = [precision(folder / f"{name}{precision.suffix}") for name in layout.graphs]
    with fast_wide_products(layout.model):
        layout.check(graphs)
    return max(graph.accepted_difference() for graph in graphs)


def _write_int8_graphs(layout: Layout, folder: Path) -> None:
    for graph in layout.graphs:
        write_int8(folder / f"{graph}{Float32Graph.suffix}", folder / f"{graph}{Int8Graph.suffix}")


def _metadata(checkpoint: UsedCheckpoint, source: Mapping[str, str] | None, further_files: list[str]) -> dict[str, str]:
    """Return what each ONNX file records of the weights in it, and of the files beside it."""
    facts = {
        "checkpoint": checkpoint.path.name,
        "checkpoint_sha256": checkpoint.sha256,
        "checkpoint_steps": ",".join(map(str, checkpoint.steps)) or "unknown",
        "checkpoint_averaged": "true" if checkpoint.averaged else "false",
    }
    if source:
        facts["source"] = source["source"]
        facts["source_revision"] = source.get("revision") or "unknown"
        facts["source_licence"] = source.get("licence") or "unknown"
    if further_files:
        facts[FURTHER_FILES] = " ".join(further_files)
    return facts


def _notice(source: Mapping[str, str], is_unchanged: bool) -> str:
    """Return the credit that goes with the export of a pretrained model, or of one that was fine-tuned from it."""
    changes = "converted to ONNX" if is_unchanged else "fine-tuned, and converted to ONNX"
    return (
        "This model is derived from a pretrained one, whose licence still applies.\n\n"
        f"Source: {source['source']}\n"
        f"Revision: {source.get('revision') or 'unknown'}\n"
        f"Licence: {source.get('licence') or 'unknown'}\n"
        f"Changes: {changes}\n"
    )


def _refusal(exp_dir: Path, reason: str) -> UserError:
    return UserError(
        f"sherpa-onnx cannot run the model in {exp_dir}: {reason}. Use it through `asr transcribe` "
        "or asr.Recognizer, or train a transducer such as custom/rnnt's."
    )


def _caveats(run: TrainedRun, model: Transducer | CtcModel) -> list[str]:
    caveats = []
    if streaming_encoder_of(model) and (obstacle := online_obstacle(model, run.settings.features)):
        caveats.append(f"this export takes whole utterances, though the encoder can stream: {obstacle}")
    if run.settings.features.trim_db:
        caveats.append("the model was trained with features.trim_db, and sherpa-onnx trims no silence: do it before")
    if run.family.uses_lm():
        caveats.append("the language model is not part of the export, so expect the error rates of decoding without it")
    if isinstance(model, Transducer) and run.settings.decode.copies > 1:
        caveats.append("the export reads one copy of the features, so expect the error rates of decode.copies=1")
    if hotword_list.is_used(run.settings.decode):
        caveats.append("the hotwords are not part of the export: give them to sherpa-onnx as its hotwords_file")
    return caveats


def _loading_code(layout: Layout, out_dir: Path, precision: type[Graph]) -> str:
    files = {graph: f"{graph}{precision.suffix}" for graph in layout.graphs} | {"tokens": TOKENS}
    arguments: dict[str, object] = {key: os.fspath(out_dir / file) for key, file in files.items()}
    arguments |= layout.loader_arguments()
    listed = "".join(f"    {key}={value!r},\n" for key, value in arguments.items())
    return f"import sherpa_onnx\n\nrecognizer = sherpa_onnx.{layout.loader}(\n{listed})\n"
