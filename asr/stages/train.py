"""Stage 4: train, or go on from the newest checkpoint."""

import contextlib
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from asr.data.batch import SpeechDataset
from asr.data.front_end import TrainingFrontEnd
from asr.data.sampler import BucketSampler
from asr.devices import device_name
from asr.errors import UserError
from asr.files import write_text
from asr.inference.decoding import decode_set
from asr.models.transducer import Transducer
from asr.progress import note, warn
from asr.scoring import score
from asr.seeds import derive_seed
from asr.settings import training_values
from asr.stages import features, prepare
from asr.stages import lang as lang_stage
from asr.stages.context import Context
from asr.stages.provenance import provenance
from asr.text.lang import Lang
from asr.training import checkpoints, dashboard
from asr.training.events import EventFile
from asr.training.trainer import Trainer, Validation


def run(context: Context) -> None:
    folder = context.folder
    check_same_data(context)
    if folder.model.exists():
        note(f"reusing {folder.model}")
        return
    lang = lang_stage.load(context)
    trainer = build_trainer(context, lang)
    saved = checkpoints.CheckpointFolder(folder.checkpoints, context.settings.train.keep_checkpoints)
    parameters = sum(param.numel() for param in trainer.model.parameters())
    if state := saved.newest():
        trainer.load_state_dict(state)
        note(f"resuming after step {trainer.position.step}")
        resumed = {"step": trainer.position.step, **provenance(context.device)}
        folder.update_info(resumed=[*folder.read_info().get("resumed", []), resumed])
    else:
        folder.update_info(parameters=parameters, training_data=_training_data(context), **provenance(context.device))
        lang.save(folder.lang)
    precision = "bf16" if trainer.settings.uses_bf16(context.device) else "float32"
    note(
        f"{parameters:,} parameters in {precision} on {device_name(context.device)}; the loss is per {trainer.loss_per}"
    )
    note(
        f"{trainer.horizon.total_steps} steps; an epoch has {len(trainer.sampler)}, and {len(trainer.dataset.utterances)} samples"
    )
    note(f"watch with: tensorboard --logdir {shlex.quote(str(folder.path))}")
    with contextlib.closing(EventFile(folder.path / "tensorboard", trainer.position.step + 1)) as events:
        if trainer.position.step == 0:
            events.add_summary(1, dashboard.layout())
            events.add_summary(1, dashboard.settings_entry(training_values(context.settings)))
        trainer.fit(events, saved)
    position = trainer.position
    folder.update_info(
        steps=position.step, samples=position.samples, train_seconds=position.seconds, bounds=trainer.tally.counts()
    )
    checkpoints.save(folder.model, {"model": trainer.model.state_dict(), "average": trainer.average.model.state_dict()})


def _training_data(context: Context) -> dict[str, str]:
    contents = prepare.contents(context)
    return {
        name: contents[name]
        for name in (("train", "lexicon") if context.settings.loss.ctc_units == "phones" else ("train",))
    }


def check_same_data(context: Context) -> None:
    folder = context.folder
    if any(folder.checkpoints.glob("*.pt")) and folder.read_info()["training_data"] != _training_data(context):
        raise UserError(
            f"{folder.path} was trained on other data than corpus.root holds now: audio, transcripts or lexicon differ. "
            "Set another exp_dir, or restore the data."
        )


def build_model(context: Context, lang: Lang) -> Transducer:
    settings = context.settings
    torch.manual_seed(derive_seed(settings.seed, "weights"))
    ctc_classes = lang.ctc_classes if settings.loss.ctc_weight else 0
    return settings.model.build(settings.features.num_mel_bins, len(lang.units), ctc_classes).to(context.device)


def evaluation_set(context: Context, name: str, lang: Lang) -> SpeechDataset:
    utterances = prepare.utterances(context, name)
    return SpeechDataset(utterances, features.reader(context, name, utterances), lang.units.encode)


def build_trainer(context: Context, lang: Lang) -> Trainer:
    settings, train = context.settings, context.settings.train
    model = build_model(context, lang)
    optimizer = settings.optim.build(model.named_parameters())
    optimizer.constrain(model.semi_orthogonal_weights())
    dataset = _training_set(context, lang)
    durations = [utterance.duration for utterance in dataset.utterances]
    return Trainer(
        model=model,
        criterion=settings.loss,
        optimizer=optimizer,
        schedule=settings.schedule,
        front_end=TrainingFrontEnd(settings.features, settings.augment).to(context.device),
        dataset=dataset,
        sampler=BucketSampler(durations, settings.seed, train.buckets, train.batch_seconds, train.global_batch),
        validate=partial(_validate, context, evaluation_set(context, "dev", lang), lang),
        settings=train,
        log_settings=settings.log,
        loss_per=settings.optim.loss_per,
        seed=settings.seed,
        device=context.device,
    )


def _training_set(context: Context, lang: Lang) -> SpeechDataset:
    train, everything = context.settings.train, prepare.utterances(context, "train")
    kept, aside = [], []
    for index, each in enumerate(everything):
        if train.min_seconds <= each.duration <= train.max_seconds:
            kept.append(index)
        else:
            limit = "under train.min_seconds" if each.duration < train.min_seconds else "over train.max_seconds"
            aside.append(f"{each.id} {each.duration:.2f} s is {limit}\n")
    if not kept:
        raise UserError(
            "no training utterance lasts between train.min_seconds and train.max_seconds. Widen that range."
        )
    if aside:
        listing = context.folder.path / "set_aside.txt"
        write_text(listing, "".join(aside))
        warn(f"{len(aside)} of {len(everything)} training utterances are set aside for their length: see {listing}")
    read = partial(_read_kept, features.reader(context, "train", everything), kept)
    encode_ctc = lang.encode_ctc if context.settings.loss.ctc_weight else None
    return SpeechDataset([everything[index] for index in kept], read, lang.units.encode, encode_ctc)


def _read_kept(read: Callable[[int], torch.Tensor], kept: list[int], index: int) -> torch.Tensor:
    return read(kept[index])


@torch.no_grad()
def _validate(context: Context, dev: SpeechDataset, lang: Lang, model: Any) -> Validation:
    """Always greedy, which is quick. The loss is the transducer's alone, per frame."""
    settings = context.settings
    hyps: dict[str, list[str]] = {}
    total, frame_count = 0.0, 0
    for batch, enc, frames, words in decode_set(
        model, dev, lang.units, replace(settings.decode, method="greedy"), context.device
    ):
        hyps.update(zip(batch.ids, words, strict=True))
        losses, _ = settings.loss.transducer_losses(model, enc, frames, batch.tokens)
        total, frame_count = total + float(losses.sum()), frame_count + int(frames.sum())
    refs = {utterance.id: utterance.text.split() for utterance in dev.utterances}
    wer, cer = (score(refs, hyps, cer, device=context.device).rate for cer in (False, True))
    samples = [
        (name, refs[name], hyps[name]) for name in list(refs)[:: max(1, len(refs) // max(1, settings.log.transcripts))]
    ]
    return Validation({"dev/wer": wer, "dev/cer": cer, "dev/loss": total / max(1, frame_count)}, samples)
