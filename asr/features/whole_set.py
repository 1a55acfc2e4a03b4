"""Computes the features of a whole set of utterances, without augmentation."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from asr.data.batch import Padded
from asr.data.utterance import Utterance
from asr.data.utterance_table import durations_of
from asr.devices import full_precision
from asr.features.base import FrontEndSettings
from asr.progress import bar

_BATCH_SECONDS = 100


def features_of(
    utterances: Sequence[Utterance],
    read: Callable[[int], Tensor],
    settings: FrontEndSettings,
    device: torch.device,
    label: str,
) -> Iterator[Tensor]:
    """Yield each utterance's features, of shape (frames, bins), on the CPU. `read` gives the audio at an index."""
    front_end = settings.build().to(device)
    batch_size = max(1, int(_BATCH_SECONDS / max(0.1, durations_of(utterances).max())))
    with (
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        bar(f"features of {label}", len(utterances), "utt") as progress,
    ):
        for start in range(0, len(utterances), batch_size):
            indices = range(start, min(start + batch_size, len(utterances)))
            audio = Padded.of(list(pool.map(read, indices))).to(device)
            with torch.no_grad(), full_precision():
                features, frames = front_end(audio.values, audio.lengths)
            yield from (matrix[:count] for matrix, count in zip(features.cpu(), frames.tolist(), strict=True))
            progress.update(len(frames))
