"""Tiny trainers on the tone corpus, for tests that take the steps themselves."""

from contextlib import closing
from itertools import islice

import torch
from support import tone_chain_recipe, tone_conformer_recipe, tone_ctc_recipe, tone_recipe, write_tone_corpus

from asr.board.events import EventFile
from asr.compose import compose
from asr.stages import prepared_trainer
from asr.training.step_log import StepLog


def tone_lstm_recipe(folder, *overrides):
    places = f"corpus.root={folder / 'corpus'}", f"cache_dir={folder / 'cache'}", f"exp_dir={folder / 'lstm'}"
    tiny = "model.width=8 model.predictor_width=8 model.joint_width=8 units.pieces=9 train.global_batch=4"
    return ["run", "librispeech/rnnt", *places, "corpus=an4", *tiny.split(), *overrides]


RECIPES = {
    "transducer": tone_recipe,
    "chain": tone_chain_recipe,
    "ctc": tone_ctc_recipe,
    "lstm": tone_lstm_recipe,
    "conformer": tone_conformer_recipe,
}


def tone_trainer(folder, model, *overrides, device="cpu"):
    if not (folder / "corpus").exists():
        write_tone_corpus(folder / "corpus")
    _, recipe, *words = RECIPES[model](folder, "device=cpu", "train.workers=0", *overrides)
    return prepared_trainer(compose(recipe, words), torch.device(device))


def take_steps(trainer, count):
    """Return the steps' losses, the last step's gradients, and the weights and buffers after it, all on the host."""
    with closing(EventFile(None, 1)) as events, closing(trainer.updates()) as updates:
        log = StepLog(events, trainer.log_settings, trust_ratios=False)
        for micro_batches in islice(updates, count):
            trainer.step(micro_batches, log)
        losses = log.flush().measured
    gradients = {name: param.grad.cpu() for name, param in trainer.model.named_parameters()}
    state = {name: value.cpu() for name, value in trainer.model.state_dict().items()}
    return {"losses": losses, "gradients": gradients, "state": state}
