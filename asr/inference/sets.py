"""Decodes a whole set of utterances, for the decode stage and for `asr eval`."""

import torch
from torch import nn

from asr.data.batch import SpeechDataset
from asr.errors import some
from asr.inference.decoding import Decoder, Weights
from asr.progress import bar, warn

Sweep = dict[Weights | None, dict[str, list[str]]]  # for each pair of weights, the words of each utterance


def decode_whole_set(
    decoder: Decoder, model: nn.Module, dataset: SpeechDataset, batch_seconds: float, device: torch.device, name: str
) -> Sweep:
    """Return the words of every utterance of the set called `name`, for each pair of weights that is swept."""
    sweep: Sweep = {}
    unfinished = []
    with bar(f"decode {name}", len(dataset.utterances), "utt") as progress:
        for batch, decoded in decoder.decode_set(model, dataset, batch_seconds, device):
            for utterance, recognition in zip(batch.ids, decoded.recognitions, strict=True):
                for weights, words in recognition.hypotheses.items():
                    sweep.setdefault(weights, {})[utterance] = words
                if not recognition.complete:
                    unfinished.append(utterance)
                progress.update()
    if unfinished:
        warn(
            f"for {len(unfinished)} utterance(s) no path within the beam ended a sentence, so the best unfinished "
            f"one stands: {some(unfinished)}. Raise decode.graph_beam or decode.max_active."
        )
    return sweep
