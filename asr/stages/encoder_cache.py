"""Computes the output of a model's frozen layers once, for `train.cache_frozen`, and keeps it in the cache."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from asr.data.batch import Padded
from asr.data.sampler import evaluation_batches
from asr.data.utterance import Utterance
from asr.devices import full_precision, has_bf16_instructions
from asr.errors import UserError
from asr.features.augment import AugmentSettings
from asr.features.front_end import TrainingFrontEnd
from asr.features.store import FRAMES, FeatureStore, write_features
from asr.models.frozen import FrozenBottom, obstacle_to_storing
from asr.ops.wide_products import fast_wide_products
from asr.progress import bar, note, warn
from asr.runs.cache import Entry
from asr.runs.frozen_weights import weights_digest
from asr.settings import flatten
from asr.stages import features, prepare
from asr.stages.context import Context

VERSION = 1
_SORTED_AT_ONCE = 1000  # utterances, among which those of similar length share a batch
_BATCH_SECONDS = 100


class EncoderCache:
    """Supplies sets as the output of a model's frozen layers. Making it has the model skip those layers.

    The model must hold its weights, and be frozen as the run's settings say.
    """

    def __init__(self, context: Context, model: nn.Module) -> None:
        if obstacle := obstacle_to_storing(model):
            raise UserError(
                f"train.cache_frozen has nothing to cache: {obstacle}. Set train.tune_layers=0 to freeze the whole "
                "encoder, or train.cache_frozen=false."
            )
        if context.settings.augment.mixes_sounds:
            raise UserError(
                "train.cache_frozen encodes each utterance only once, so it cannot add augment.noise or "
                "augment.reverb. Set train.cache_frozen=false, or leave those out."
            )
        self._context = context
        self._bottom = FrozenBottom(model)
        self._identity = self._describe_layers()  # now, since the model may be sharded later
        self._bottom.skip()

    def front_end(self) -> TrainingFrontEnd:
        """Return the front end of training, which puts the masks of `augment` on the cached output."""
        settings = self._context.settings
        encoder = self._bottom.encoder
        augment = AugmentSettings() if settings.train.rank_invariant else settings.augment
        if augment.speed or augment.frequency_warp:
            warn("augment.speed and augment.frequency_warp have no effect with train.cache_frozen: only the masks do")
        longest = augment.time_mask_frames and math.ceil(augment.time_mask_frames / encoder.subsampling)
        masks = replace(augment, speed=0.0, frequency_warp=0.0, time_mask_frames=longest)
        front_end = TrainingFrontEnd(replace(settings.features, train_from="cache"), masks)
        front_end.frame_shift *= encoder.subsampling
        front_end.dimension = encoder.width
        return front_end

    def reader(self, context: Context, name: str, utterances: Sequence[Utterance]) -> Callable[[int], Tensor]:
        """Return a function from an utterance's index in a set to its output, which is computed unless it is cached.

        `context` is that of the set's corpus. Only one rank may be the first to ask for a set.
        """
        entry = self._entry(context, name)
        if not entry.is_filled():
            self.fill(context, name)
        return features.stored_reader(entry, FeatureStore(entry.folder, self._bottom.encoder.width), utterances)

    def fill(self, context: Context, name: str) -> None:
        """Compute the output for a set, unless it is cached."""
        self._entry(context, name).fill(partial(self._build, context, name))

    def _entry(self, context: Context, name: str) -> Entry:
        inputs = {
            "encoded": VERSION,
            "features": features.identity(context, name),
            "layers": self._identity,
            "bf16": self._uses_bf16(name),
        }
        return Entry(context.cache_dir, "features", inputs, sampled=(FRAMES,))

    def _describe_layers(self) -> dict[str, Any]:
        """Return all that the frozen layers' output depends on, beside their input."""
        settings = self._context.settings
        section = settings.values["encoder" if settings.encoder else "model"]
        # The number of layers is told by the weights, so models that differ only above the frozen ones share an entry.
        shape = {key: value for key, value in flatten(section).items() if "dropout" not in key and key != "layers"}
        return {"settings": shape, "weights": weights_digest(self._bottom.tensors())}

    def _uses_bf16(self, name: str) -> bool:
        """Return whether a set is encoded in bf16. Dev and test never are, so their transcripts are a user's too."""
        precision = self._context.settings.train.precision
        if name != "train" or precision == "float32":
            return False
        return precision == "bf16" or has_bf16_instructions(self._context.device)

    def _build(self, context: Context, name: str, folder: Path) -> dict[str, Any]:
        count = len(prepare.utterances(context, name))
        note(f"the frozen layers encode {count} utterances, once for all runs that share these layers and this set")
        with bar("encode", count, "utt") as progress:
            inputs = features.each_utterance(context, name)
            write_features(folder, self._outputs(inputs, self._uses_bf16(name), progress.update))
        return {}

    def _outputs(self, inputs: Iterable[Tensor], bf16: bool, report: Callable[[int], object]) -> Iterator[Tensor]:
        """Yield each utterance's output, in the order of the inputs. `report` is told the size of each batch."""
        remaining = iter(inputs)
        frame_shift = self._context.settings.features.frame_shift
        while group := list(islice(remaining, _SORTED_AT_ONCE)):
            outputs: dict[int, Tensor] = {}
            for members in evaluation_batches([len(each) * frame_shift for each in group], _BATCH_SECONDS):
                batch = Padded.of([group[index] for index in members])
                outputs.update(zip(members, self._encode(batch, bf16), strict=True))
                report(len(members))
            yield from (outputs[index] for index in range(len(group)))

    @torch.no_grad()
    def _encode(self, batch: Padded, bf16: bool) -> list[Tensor]:
        device = self._context.device
        with (
            full_precision(),
            torch.autocast(device.type, torch.bfloat16, bf16),
            fast_wide_products(self._bottom.encoder),
        ):
            output, frames = self._bottom(batch.to(device).values, batch.lengths)
        return [rows[:count] for rows, count in zip(output.float().cpu(), frames.tolist(), strict=True)]
