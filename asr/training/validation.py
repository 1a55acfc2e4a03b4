"""Measures dev WER, CER and loss during training. Each rank decodes its own part of dev."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from asr.data.batch import Batch, SpeechDataset
from asr.data.utterance import Utterance
from asr.errors import UserError
from asr.inference.decoding import DecodedBatch, Decoder
from asr.parallel.ranks import Ranks
from asr.scoring import score
from asr.text.scoring_rule import ScoringRule
from asr.training.memory import out_of_memory_as
from asr.training.reading import portable
from asr.training.trainer import Validation


class _ValidatedBatch(NamedTuple):
    words: dict[str, list[str]]
    loss: float  # summed over the utterances whose transcript has a path
    frames: int  # of those utterances
    unalignable: list[str]  # the ids of the others


@dataclass(frozen=True)
class Validator:
    """The function that the trainer calls with its model. All ranks must call it together.

    Attributes:
        dev: All utterances of dev.
        own_part: The part of dev that this rank decodes.
        decoder: The decoder of the model's family, set up to be quick.
        losses: Returns each utterance's loss, and whether its transcript has a path.
        batch_seconds: The most audio in one batch.
        shown_transcripts: About this many transcripts are returned for the log.
        report_unalignable: Is called on rank 0 with the ids of the utterances that the loss leaves out, if any.
        ranks: The processes of the run.
        device: The device of the model.
        scoring_rule: What is done to the references and the hypotheses before they are scored.
    """

    dev: Sequence[Utterance]
    own_part: SpeechDataset
    decoder: Decoder
    losses: Callable[[nn.Module, Batch, DecodedBatch], tuple[Tensor, Tensor]]
    batch_seconds: float
    shown_transcripts: int
    report_unalignable: Callable[[list[str]], None]
    ranks: Ranks
    device: torch.device
    scoring_rule: ScoringRule = field(default_factory=ScoringRule)

    @torch.no_grad()
    def __call__(self, model: nn.Module) -> Validation:
        batches = self._batches_of_all_ranks(model)
        references = self.scoring_rule({utterance.id: utterance.text.split() for utterance in self.dev})
        hypotheses = self.scoring_rule({name: words for batch in batches for name, words in batch.words.items()})
        frames = sum(batch.frames for batch in batches)
        figures = {
            "dev/wer": score(references, hypotheses, False, device=self.device).rate,
            "dev/cer": score(references, hypotheses, True, device=self.device).rate,
            "dev/loss": sum(batch.loss for batch in batches) / frames if frames else torch.nan,
        }
        unalignable = sorted(name for batch in batches for name in batch.unalignable)
        if unalignable:
            figures["dev/unalignable"] = len(unalignable)
            self.ranks.on_rank_zero(partial(self.report_unalignable, unalignable))
        stride = max(1, len(references) // max(1, self.shown_transcripts))
        shown = [(name, references[name], hypotheses[name]) for name in list(references)[::stride]]
        return Validation(figures, shown, only_blanks=not any(hypotheses.values()), has_loss=frames > 0)

    def _batches_of_all_ranks(self, model: nn.Module) -> list[_ValidatedBatch]:
        """Gather every rank's results. One rank's error is raised on all, so that they save a checkpoint together."""
        own: list[_ValidatedBatch] | Exception
        try:
            with out_of_memory_as(lambda: "validation ran out of memory. Lower decode.batch_seconds."):
                own = list(self._own_batches(model))
        except (UserError, OSError) as error:
            own = portable(error)
        batches = []
        for outcome in self.ranks.gather(own):
            if isinstance(outcome, Exception):
                raise outcome
            batches += outcome
        return batches

    def _own_batches(self, model: nn.Module) -> Iterator[_ValidatedBatch]:
        # Divergence is left for the trainer to report, since it knows the step and the batch at which that began.
        decoded_set = self.decoder.decode_set(model, self.own_part, self.batch_seconds, self.device, check_finite=False)
        for batch, decoded in decoded_set:
            losses, has_path = self.losses(model, batch, decoded)
            has_path = has_path.cpu()
            yield _ValidatedBatch(
                words={name: found.words for name, found in zip(batch.ids, decoded.recognitions, strict=True)},
                loss=float(losses.sum()),
                frames=int(decoded.frames[has_path].sum()),
                unalignable=[name for name, fits in zip(batch.ids, has_path.tolist(), strict=True) if not fits],
            )
