"""Dev WER, CER and loss during training. Each rank decodes its own part of dev."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from asr.data.utterance_table import UtteranceTable
from asr.errors import UserError
from asr.files import write_text
from asr.progress import note
from asr.scoring import score
from asr.stages.context import Context
from asr.stages.families.base import Checked
from asr.training.memory import out_of_memory_as
from asr.training.trainer import Validation

Validator = Callable[[Any], Iterator[Checked]]


@torch.no_grad()
def validate(context: Context, dev: UtteranceTable, validator: Validator, model: Any) -> Validation:
    """`validator` decodes this rank's part of `dev`."""
    settings, batches = context.settings, _all_batches(context, validator, model)
    hyps = {name: words for batch in batches for name, words in batch.words.items()}
    total, frame_count = sum(batch.loss for batch in batches), sum(batch.frames for batch in batches)
    refs = {utterance.id: utterance.text.split() for utterance in dev}
    wer, cer = (score(refs, hyps, cer, device=context.device).rate for cer in (False, True))
    shown = list(refs)[:: max(1, len(refs) // max(1, settings.log.transcripts))]
    figures = {"dev/wer": wer, "dev/cer": cer, "dev/loss": total / frame_count if frame_count else torch.nan}
    if left_out := sorted(name for batch in batches for name in batch.unalignable):
        figures["dev/unalignable"] = len(left_out)
        if context.ranks.is_rank_zero and not (listing := context.folder.path / "unalignable_dev.txt").exists():
            write_text(listing, "".join(f"{name}\n" for name in left_out))
            note(f"dev/loss leaves out {len(left_out)} of {len(refs)} utterances, which have no path: see {listing}")
    return Validation(figures, [(name, refs[name], hyps[name]) for name in shown], not any(hyps.values()))


def _all_batches(context: Context, validator: Validator, model: Any) -> list[Checked]:
    """One rank's error is raised on all, so that they can save a checkpoint together."""
    own: list[Checked] | str
    try:
        with out_of_memory_as(lambda: "validation ran out of memory. Lower decode.batch_seconds."):
            own = list(validator(model))
    except UserError as error:
        own = str(error)
    batches = []
    for outcome in context.ranks.gather(own):
        if isinstance(outcome, str):
            raise UserError(outcome)
        batches += outcome
    return batches
