"""Stage 4: train the model, or go on from the newest checkpoint. This is the only stage that all ranks run."""

import contextlib
import gc
import shlex
from functools import partial
from typing import Any, NoReturn

from asr.board import dashboard
from asr.board.events import EventFile
from asr.devices import device_name
from asr.errors import TrainingDiverged, UserError, some
from asr.families import Lang
from asr.ops import use_kernels
from asr.progress import note, warn
from asr.runs import earlier, frozen_weights
from asr.runs.kept import keep_lengths
from asr.runs.provenance import provenance
from asr.settings import flatten, training_values
from asr.stages import extending, fine_tuning, kernels, launch, prepare, sounds
from asr.stages import lang as lang_stage
from asr.stages.assembly import build_trainer
from asr.stages.context import Context
from asr.stages.same_data import accept_data
from asr.training import mlperf_log
from asr.training.health import Diverged
from asr.training.trainer import Trainer


def run(context: Context) -> None:
    context.ranks.on_rank_zero(partial(accept_data, context), takes_long=True)
    _check_ranks_see_the_same(context, None)  # before a rank reads a file that it may lack
    is_trained = not extending.is_asked(context) and _reuses_finished_model(context)
    _check_ranks_see_the_same(context, is_trained)
    if is_trained:
        return
    context.ranks.on_rank_zero(partial(extending.point_out_shorter_run, context))
    if context.settings.parallel.layout == "single" or context.ranks.joined:
        _train(context)
        if context.settings.train.cache_frozen:
            gc.collect()  # such a model refers to itself, and would stay in memory while decoding loads another
    else:
        launch.train_on_ranks(context)


def _reuses_finished_model(context: Context) -> bool:
    """Return whether training has finished, and say so. Refuse a finished run that lacks the weights to decode with."""
    folder = context.folder
    if folder.has_final_model():
        note(f"reusing {folder.model}")
        return True
    if folder.has_step_checkpoint() or not folder.can_resume():
        return False
    held = folder.stored_checkpoints()
    wanted = context.settings.decode.checkpoint
    if wanted not in held:
        choices = " or ".join(f"decode.checkpoint={name}" for name in held)
        raise UserError(
            f"{folder.path} has finished training, but {wanted}.pt is not in {folder.checkpoints}. To use the weights "
            f"that it keeps, add {choices}. To train anew, set another exp_dir."
        )
    note(f"training has finished; reusing {held[wanted]}")
    return True


def keep_for_transcribing(context: Context, lang: Lang) -> None:
    """Put into the run's folder what transcription needs beside the weights and the lang. Decoding may change it."""
    keep_lengths(context.folder, prepare.lengths(context))
    context.family.keep_lm(lang, prepare.prepared_corpus(context), context.folder)


def _check_ranks_see_the_same(context: Context, found: object) -> None:
    """Refuse to train unless every rank has found the same in the run's folder."""
    if len(set(context.ranks.gather((context.folder.info.exists(), found)))) > 1:
        raise UserError(
            f"the ranks see different files in {context.folder.path}. Put exp_dir and cache_dir on a file system "
            "that all machines share."
        )


def _train(context: Context) -> None:
    folder = context.folder
    settings = context.settings
    writes_logs = context.ranks.is_rank_zero
    state = folder.read_training_state()
    _check_ranks_see_the_same(context, state and state["position"]["step"])
    with mlperf_log.open_log(folder.mlperf_log, writes_logs and settings.log.mlperf, bool(state)) as log:
        trainer = _start(context, state)
        del state  # the checkpoint's copy of the weights would take memory for the whole of training
        kernel_choices = kernels.choose_for_training(context, trainer)
        if log:
            log.describe(flatten(settings.values), trainer, len(prepare.utterances(context, "dev")))
        events = EventFile(folder.tensorboard if writes_logs else None, trainer.position.step + 1)
        with contextlib.closing(events), use_kernels(**kernel_choices):
            if trainer.position.step == 0:
                events.add_summary(1, dashboard.layout())
                events.add_summary(1, dashboard.settings_entry(str(folder.path), training_values(settings)))
                events.add_summary(1, dashboard.scalars({"train/samples_per_epoch": trainer.sampler.samples}))
            try:
                trainer.fit(events, folder.checkpoint_folder(settings.train.keep_checkpoints), log)
            except Diverged as error:
                weights = trainer.parallel.state_dict()  # all ranks take part in gathering them
                context.ranks.on_rank_zero(partial(_explain_divergence, context, trainer, error, weights))
    context.ranks.on_rank_zero(partial(_finish, context, trainer, trainer.weights()))


def _start(context: Context, state: dict[str, Any] | None) -> Trainer:
    lang = lang_stage.load(context)
    trainer = build_trainer(context, lang, state)
    peak_learning_rate = trainer.optimizer.param_groups[0]["lr"]  # a checkpoint replaces it by that of its step
    if state:
        trainer.load_state_dict(state)
    context.ranks.on_rank_zero(partial(extending.begin, context, trainer, peak_learning_rate), takes_long=True)
    if state:
        note(f"resuming after step {trainer.position.step}")
    context.ranks.on_rank_zero(partial(_record_start, context, trainer, lang), takes_long=True)
    trainer.frozen_file = context.ranks.gather(trainer.frozen_file)[0]
    _announce(context, trainer)
    return trainer


def _parameter_count(trainer: Trainer) -> int:
    return sum(param.numel() for param in trainer.model.parameters())


def _record_start(context: Context, trainer: Trainer, lang: Lang) -> None:
    """Record in run.json how this call trains. A first start also stores the lang, and many frozen weights."""
    folder = context.folder
    parallel = trainer.parallel
    # A micro-batch's limits may change between calls, and they affect the random draws and batch norm's statistics.
    limits = {key: value for key, value in vars(context.settings.train).items() if key.startswith("pass_")}
    layout = {"layout": parallel.layout, "ranks": context.ranks.count, "sharded_share": parallel.sharded_share}
    this_call = provenance(context.device) | limits | layout | {"precision": trainer.precision}
    entries = layout | {
        "train_utterances": len(trainer.dataset.utterances),
        "samples_per_epoch": trainer.sampler.samples,
        "failure": None,
    }
    if trainer.position.step:
        folder.keep_damaged_checkpoints(trainer.position.step)
        earlier_calls = folder.read_info().get("resumed", [])
        folder.update_info(resumed=[*earlier_calls, {"step": trainer.position.step, **this_call}], **entries)
        return
    kept = earlier.keep_leftovers(folder)
    if kept:
        warn(f"no checkpoint can be resumed from, so training starts anew. What the folder held is kept in {kept}")
    data = {"training_data": prepare.training_data(context), "dev_data": prepare.contents(context)["dev"]}
    data["sound_data"] = sounds.contents(context)
    source = fine_tuning.source_of_lang(context)
    if source and (origin := source.folder.origin()):
        entries["derived_from"] = origin
    folder.update_info(parameters=_parameter_count(trainer), **data, **this_call | entries)
    context.family.write_lang(lang, folder.lang)
    keep_for_transcribing(context, lang)
    trainer.frozen_file = frozen_weights.store_apart(folder, trainer.frozen_weights())


def _announce(context: Context, trainer: Trainer) -> None:
    parallel = trainer.parallel
    sampler = trainer.sampler
    note(
        f"{_parameter_count(trainer):,} parameters in {trainer.precision} on {device_name(context.device)}; "
        f"the loss is per {trainer.loss_per}"
    )
    if parallel.layout != "single":
        note(
            f"parallel={parallel.layout} on {context.ranks.count} rank(s): each batch is split over "
            f"{parallel.data_parallel_size} data-parallel rank(s), and {parallel.sharded_share:.1%} of the parameters "
            "are sharded"
        )
    if trainer.settings.rank_invariant:
        warn("train.rank_invariant turns off augmentation, dropout and batch statistics: use it for checks only")
    extra = sampler.samples - sampler.drawn
    fate = f": {abs(extra)} {'repeated' if extra > 0 else 'left out'} in each" if extra else ""
    note(
        f"{trainer.horizon.total_steps} steps in all; an epoch has {len(sampler)} steps and {sampler.samples} samples "
        f"(train.last_batch={trainer.settings.last_batch}{fate})"
    )
    note(f"watch with: asr tensorboard {shlex.quote(str(context.folder.path))}")


def _explain_divergence(context: Context, trainer: Trainer, error: Diverged, weights: dict[str, Any]) -> NoReturn:
    """Save the batch at which the divergence began, with the weights at the stop, and raise the error anew."""
    members = trainer.loader.batch_at(error.first)
    utterances = [trainer.dataset.utterances[index] for index in members]
    inputs = [trainer.dataset.read(index) for index in members]
    ids = [utterance.id for utterance in utterances]
    texts = [utterance.text for utterance in utterances]
    batch = {"step": error.first, "ids": ids, "texts": texts, "inputs": inputs, "model": weights}
    path = context.folder.write_failed_batch(batch)
    broken = [name for name, values in zip(ids, inputs, strict=True) if not values.isfinite().all()]
    if broken:
        cure = f"The features of {some(broken)} are not finite: remove their entry from cache_dir/features."
    else:
        cure = "Check those utterances, lower optim.lr, or set optim.max_grad_norm or optim.max_change."
    context.folder.update_info(bounds=trainer.tally.counts())
    raise TrainingDiverged(f"{error}. Step {error.first} had {some(ids, 10)}, and is saved in {path}. {cure}")


def _finish(context: Context, trainer: Trainer, weights: dict[str, Any]) -> None:
    folder = context.folder
    position = trainer.position
    if position.unalignable:
        lines = [f"{name} {count}" for name, count in sorted(position.unalignable.items())]
        listing = folder.write_listing("unalignable", lines)
        left_out = sum(position.unalignable.values())
        warn(f"{left_out} of {position.samples} samples were left out of a loss: see {listing}")
    folder.update_info(
        steps=position.step, samples=position.samples, train_seconds=position.seconds, bounds=trainer.tally.counts()
    )
    folder.write_final_model(weights)
