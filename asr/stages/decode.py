"""Stage 5: transcribe dev and test with the trained model."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from asr.errors import UserError
from asr.files import read_json, write_json
from asr.inference.decoding import decode_set
from asr.progress import bar, note
from asr.scoring import write_transcripts
from asr.stages import prepare
from asr.stages.assembly import build_model, evaluation_set
from asr.stages.cache import file_sha256
from asr.stages.context import Context
from asr.stages.train import check_same_data
from asr.text.lang import Lang
from asr.training import checkpoints

VERSION = 1
DECODED_SETS = ("dev", "test")


def output_folder(context: Context, name: str) -> Path:
    return context.folder.path / "decode" / name


def is_done(context: Context, name: str, **more: str) -> bool:
    """Whether the set was decoded with this model and these settings."""
    folder = output_folder(context, name)
    if not all((folder / file).exists() for file in ("done.json", "hyp.txt", "ref.txt", "utt2spk")):
        return False
    return (_inputs(context, name) | more).items() <= read_json(folder / "done.json").items()


def _inputs(context: Context, name: str) -> dict[str, Any]:
    if not context.folder.model.exists():
        raise UserError(f"{context.folder.path} has no trained model yet. Run with --stage train.")
    settings = context.settings
    model, part = file_sha256(context.folder.model), getattr(settings.corpus, name)
    return {"version": VERSION, "decode": asdict(settings.decode), "model": model, "part": part}


def run(context: Context) -> None:
    check_same_data(context)
    for name in DECODED_SETS:
        folder, content = output_folder(context, name), prepare.contents(context)[name]
        if is_done(context, name, content=content):
            note(f"reusing {folder}")
        else:
            _decode(context, name, _inputs(context, name) | {"content": content})


def _decode(context: Context, name: str, inputs: dict[str, Any]) -> None:
    settings, folder = context.settings, output_folder(context, name)
    lang = Lang.load(context.folder.lang, settings.units.kind)
    model, dataset = build_model(context, lang).eval(), evaluation_set(context, name, lang)
    model.load_state_dict(checkpoints.load(context.folder.model)["average" if settings.decode.averaged else "model"])
    hyps: dict[str, list[str]] = {}
    with bar(f"decode {name}", len(dataset.utterances), "utt") as progress:
        for batch, _, _, words in decode_set(model, dataset, lang.units, settings.decode, context.device):
            hyps.update(zip(batch.ids, words, strict=True))
            progress.update(len(words))
    # Scores of the earlier transcripts must not stand beside the new ones.
    (folder / "done.json").unlink(missing_ok=True)
    context.folder.results.unlink(missing_ok=True)
    shutil.rmtree(folder / "scoring_kaldi", ignore_errors=True)
    write_transcripts(folder / "hyp.txt", hyps)
    write_transcripts(folder / "ref.txt", {each.id: each.text.split() for each in dataset.utterances})
    write_transcripts(folder / "utt2spk", {each.id: [each.speaker] for each in dataset.utterances})
    write_json(folder / "done.json", inputs)
