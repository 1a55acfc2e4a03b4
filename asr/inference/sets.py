"""Decodes a whole set of utterances, for the decode stage and for `asr eval`."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import nn

from asr.data.batch import SpeechDataset
from asr.errors import some
from asr.inference.decoding import Decoder, Recognition, Weights
from asr.models.encoders.streaming import streaming_encoder_of
from asr.progress import bar, warn
from asr.search.lattice import Lattice
from asr.text.scoring_rule import ScoringRule

Sweep = dict[Weights | None, dict[str, list[str]]]  # for each pair of weights, the words of each utterance


@dataclass(frozen=True)
class DecodedWholeSet:
    """What a decoder found in a set.

    Attributes:
        sweep: The transcripts.
        first_pass: The transcripts before rescoring. This is empty if the decoder does not rescore.
        lattices: Each utterance's lattice before rescoring. This is empty if the decoder makes none.
    """

    sweep: Sweep = field(default_factory=dict)
    first_pass: Sweep = field(default_factory=dict)
    lattices: dict[str, Lattice] = field(default_factory=dict)

    def under(self, rule: ScoringRule) -> "DecodedWholeSet":
        """Return the same with the transcripts in the form in which they are scored."""
        sweep = {weights: rule(transcripts) for weights, transcripts in self.sweep.items()}
        first_pass = {weights: rule(transcripts) for weights, transcripts in self.first_pass.items()}
        return DecodedWholeSet(sweep, first_pass, self.lattices)


def decode_whole_set(
    decoder: Decoder, model: nn.Module, dataset: SpeechDataset, batch_seconds: float, device: torch.device, name: str
) -> DecodedWholeSet:
    """Return the words of every utterance of the set called `name`, for each pair of weights that is swept."""
    batches = decoder.decode_set(model, dataset, batch_seconds, device)
    found = (each for batch, decoded in batches for each in zip(batch.ids, decoded.recognitions, strict=True))
    return _gather(found, len(dataset.utterances), name)


def decode_lattices(decoder: Decoder, lattices: Mapping[str, Lattice], name: str) -> DecodedWholeSet:
    """Return what `decode_whole_set` would, from the lattices of an earlier search."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        recognitions = pool.map(decoder.recognise_lattice, lattices.values())
        return _gather(zip(lattices, recognitions, strict=True), len(lattices), name)


def lattice_key(decoder: Decoder, model: nn.Module, dataset: SpeechDataset) -> str | None:
    """Return a fingerprint of all that a set's lattices depend on, or None if the decoder makes none."""
    inputs = decoder.lattice_inputs()
    if inputs is None:
        return None
    digest = hashlib.sha256(json.dumps([inputs, [utterance.id for utterance in dataset.utterances]]).encode())
    encoder = streaming_encoder_of(model)
    if encoder is not None:
        digest.update(f"chunk {encoder.chunk}".encode())
    for tensors in model.state_dict().values(), map(dataset.read, range(len(dataset.utterances))):
        for tensor in tensors:
            digest.update(str(tensor.shape).encode())
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _gather(found: Iterable[tuple[str, Recognition]], count: int, name: str) -> DecodedWholeSet:
    whole = DecodedWholeSet()
    unfinished = []
    with bar(f"decode {name}", count, "utt") as progress:
        for utterance, recognition in found:
            for sweep, hypotheses in (whole.sweep, recognition.hypotheses), (whole.first_pass, recognition.first_pass):
                for weights, words in (hypotheses or {}).items():
                    sweep.setdefault(weights, {})[utterance] = words
            if recognition.lattice is not None:
                whole.lattices[utterance] = recognition.lattice
            if not recognition.complete:
                unfinished.append(utterance)
            progress.update()
    if unfinished:
        warn(
            f"for {len(unfinished)} utterance(s) no path within the beam ended a sentence, so the best unfinished "
            f"one stands: {some(unfinished)}. Raise decode.graph_beam or decode.max_active."
        )
    return whole
