"""Stage 4: train, or go on from the newest checkpoint."""

import contextlib
import shlex
from functools import partial
from typing import Any, NoReturn

from asr.devices import device_name
from asr.errors import UserError, some
from asr.files import write_text
from asr.ops import use_kernels
from asr.progress import note, warn
from asr.runs.provenance import provenance
from asr.settings import flatten, training_values
from asr.stages import kernels, launch, prepare
from asr.stages import lang as lang_stage
from asr.stages.assembly import build_trainer
from asr.stages.context import Context
from asr.stages.families import family_of
from asr.training import checkpoints, dashboard, mlperf_log
from asr.training.events import EventFile
from asr.training.health import Diverged
from asr.training.trainer import Trainer


def run(context: Context) -> None:
    """The only stage that all ranks run."""
    check_same_data(context)
    if _agreed(context, _is_trained(context)):
        note(f"reusing {context.folder.model}")
    elif context.settings.parallel.layout == "single" or context.ranks.joined:
        _train(context)
    else:
        launch.train_on_ranks(context)


def _agreed(context: Context, found: Any) -> Any:
    """What every rank has found in the run's folder."""
    if len(set(context.ranks.gather((context.folder.info.exists(), found)))) > 1:
        raise UserError(
            f"the ranks see different files in {context.folder.path}. Put exp_dir and cache_dir on a file system "
            "that all machines share."
        )
    return found


def _is_trained(context: Context) -> bool:
    if not (final := context.folder.model).exists():
        return False
    try:
        checkpoints.load(final)
    except checkpoints.DamagedCheckpoint:
        if not any(context.folder.checkpoints.glob("step-*.pt")):
            raise
        warn(f"{final} is damaged; going back to the checkpoint before it")
        return False
    return True


def _train(context: Context) -> None:
    folder, settings, first = context.folder, context.settings, context.ranks.is_rank_zero
    saved = checkpoints.CheckpointFolder(folder.checkpoints, settings.train.keep_checkpoints)
    state = saved.newest()
    _agreed(context, state and state["position"]["step"])
    with mlperf_log.open_log(folder.path / "mlperf.log", first and settings.log.mlperf, bool(state)) as log:
        trainer = _start(context, state)
        del state
        kernel_choices = kernels.choose_for_training(context, trainer)
        if log:
            log.describe(flatten(settings.values), trainer, len(prepare.utterances(context, "dev")))
        events = EventFile(folder.path / "tensorboard" if first else None, trainer.position.step + 1)
        with contextlib.closing(events), use_kernels(**kernel_choices):
            if trainer.position.step == 0:
                events.add_summary(1, dashboard.layout())
                events.add_summary(1, dashboard.settings_entry(str(folder.path), training_values(settings)))
                events.add_summary(1, dashboard.scalars({"train/samples_per_epoch": trainer.sampler.samples}))
            try:
                trainer.fit(events, saved, log)
            except Diverged as error:
                context.ranks.on_rank_zero(partial(_explain, context, trainer, error, trainer.parallel.state_dict()))
    context.ranks.on_rank_zero(partial(_finish, context, trainer, trainer.weights()))


def _start(context: Context, state: dict[str, Any] | None) -> Trainer:
    lang = lang_stage.load(context)
    trainer = build_trainer(context, lang)
    if state:
        trainer.load_state_dict(state)
        note(f"resuming after step {trainer.position.step}")
    context.ranks.on_rank_zero(partial(_record_start, context, trainer, lang))
    _announce(context, trainer)
    return trainer


def _parameter_count(trainer: Trainer) -> int:
    return sum(param.numel() for param in trainer.model.parameters())


def _record_start(context: Context, trainer: Trainer, lang: Any) -> None:
    folder, parallel = context.folder, trainer.parallel
    # These may change between calls, and they do change the random draws and batch norm's statistics.
    limits = {key: value for key, value in vars(context.settings.train).items() if key.startswith("pass_")}
    layout = {"layout": parallel.layout, "ranks": context.ranks.count, "sharded_share": parallel.sharded_share}
    facts = provenance(context.device) | limits | layout | {"precision": trainer.precision}
    epoch = {"train_utterances": len(trainer.dataset.utterances), "samples_per_epoch": trainer.sampler.samples}
    always = layout | epoch | {"failure": None}
    if step := trainer.position.step:
        folder.update_info(resumed=[*folder.read_info().get("resumed", []), {"step": step, **facts}], **always)
        return
    data = family_of(context).training_data()
    folder.update_info(parameters=_parameter_count(trainer), training_data=data, **facts | always)
    for outdated in folder.results, folder.checkpoints / checkpoints.BEST:  # of an earlier model
        outdated.unlink(missing_ok=True)
    family_of(context).store_lang(lang)


def _announce(context: Context, trainer: Trainer) -> None:
    precision = trainer.precision
    where, parallel, sampler = device_name(context.device), trainer.parallel, trainer.sampler
    note(f"{_parameter_count(trainer):,} parameters in {precision} on {where}; the loss is per {trainer.loss_per}")
    if parallel.layout != "single":
        note(
            f"parallel={parallel.layout} on {context.ranks.count} rank(s): each batch is dealt into "
            f"{parallel.data_parallel_size} share(s), and {parallel.sharded_share:.1%} of the parameters are sharded"
        )
    if trainer.settings.rank_invariant:
        warn("train.rank_invariant turns off augmentation, dropout and batch statistics: use it for checks only")
    extra = sampler.samples - len(trainer.dataset.utterances)
    fate = f": {abs(extra)} {'repeated' if extra > 0 else 'left out'} in each" if extra else ""
    note(
        f"{trainer.horizon.total_steps} steps in all; an epoch has {len(sampler)} steps and {sampler.samples} samples "
        f"(train.last_batch={trainer.settings.last_batch}{fate})"
    )
    note(f"watch with: tensorboard --logdir {shlex.quote(str(context.folder.path))}")


def _explain(context: Context, trainer: Trainer, error: Diverged, weights: dict[str, Any]) -> NoReturn:
    """Saves the first of the bad batches, with the weights at the stop."""
    members, path = trainer.loader.batch_at(error.first), context.folder.path / "failed_batch.pt"
    chosen, inputs = [trainer.dataset.utterances[index] for index in members], list(map(trainer.dataset.read, members))
    ids, texts = [each.id for each in chosen], [each.text for each in chosen]
    checkpoints.save(path, {"step": error.first, "ids": ids, "texts": texts, "inputs": inputs, "model": weights})
    if broken := [name for name, values in zip(ids, inputs, strict=True) if not values.isfinite().all()]:
        cure = f"The features of {some(broken)} are not finite: remove their entry from cache_dir/features."
    else:
        cure = "Check those utterances, lower optim.lr, or set optim.max_grad_norm or optim.max_change."
    context.folder.update_info(bounds=trainer.tally.counts())
    raise UserError(f"{error}. Step {error.first} had {some(ids, 10)}, and is saved in {path}. {cure}")


def _finish(context: Context, trainer: Trainer, weights: dict[str, Any]) -> None:
    folder, position = context.folder, trainer.position
    if position.unalignable:
        listing = folder.path / "unalignable.txt"
        write_text(listing, "".join(f"{name} {count}\n" for name, count in sorted(position.unalignable.items())))
        warn(
            f"{sum(position.unalignable.values())} of {position.samples} samples were left out of a loss: see {listing}"
        )
    folder.update_info(
        steps=position.step, samples=position.samples, train_seconds=position.seconds, bounds=trainer.tally.counts()
    )
    checkpoints.save(folder.model, weights)


def check_same_data(context: Context) -> None:
    folder = context.folder
    if (
        checkpoints.has_begun(folder.checkpoints)
        and folder.read_info()["training_data"] != family_of(context).training_data()
    ):
        raise UserError(
            f"{folder.path} was trained on other data than the corpus holds now: "
            "audio, transcripts or lexicon differ. Set another exp_dir, or restore the data."
        )
