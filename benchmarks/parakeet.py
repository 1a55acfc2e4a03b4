"""An imported Parakeet beside the same checkpoint in transformers: the encoders' outputs, and the greedy transcripts.

It takes the shortest recordings of a folder. The two models are loaded one after the other.
"""

import argparse
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from asr.audio.recordings import open_file
from asr.corpora.sources.rows import has_audio_suffix
from asr.data.batch import Padded
from asr.data.manifests import files_under
from asr.families.trained import TrainedRun

SAMPLE_RATE = 16000
THEIR_BATCH = 10


class Found(NamedTuple):
    """What a model makes of one recording."""

    encoded: Tensor
    words: list[str]


def shortest_clips(folder: Path, count: int) -> dict[str, Tensor]:
    """Read the shortest recordings under a folder, by name. They must have one channel and 16,000 samples a second."""
    lengths = {}
    for path in map(Path, filter(has_audio_suffix, files_under(folder))):
        with open_file(path) as recording:
            if recording.sample_rate != SAMPLE_RATE or recording.channels != 1:
                raise SystemExit(f"{path} does not have one channel at {SAMPLE_RATE} Hz")
            lengths[path] = recording.samples
    clips = {}
    for path in sorted(lengths, key=lambda path: (lengths[path], path))[:count]:
        with open_file(path) as recording:
            clips[path.stem] = torch.cat([torch.tensor(block) for block in recording.channel(0)])
    return clips


def batches(clips: Mapping[str, Tensor], size: int) -> Iterator[tuple[list[str], list[Tensor]]]:
    names = list(clips)
    for start in range(0, len(names), size):
        batch = names[start : start + size]
        yield batch, [clips[name] for name in batch]


@torch.no_grad()
def theirs(source: str, clips: Mapping[str, Tensor]) -> Iterator[tuple[str, Found]]:
    processor = transformers.AutoProcessor.from_pretrained(source)
    architecture = transformers.AutoConfig.from_pretrained(source).architectures[0]
    model = getattr(transformers, architecture).from_pretrained(source, dtype=torch.float32)
    outputs = []
    model.encoder.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    for names, batch in batches(clips, THEIR_BATCH):
        inputs = processor([clip.numpy() for clip in batch], sampling_rate=SAMPLE_RATE, return_tensors="pt")
        tokens = model.generate(**inputs, return_dict_in_generate=True).sequences
        texts = processor.batch_decode(tokens, skip_special_tokens=True)
        output = outputs.pop()
        for name, encoded, mask, text in zip(
            names, output.last_hidden_state, output.attention_mask, texts, strict=True
        ):
            yield name, Found(encoded[: mask.sum()], text.split())


@torch.no_grad()
def ours(exp_dir: Path, clips: Mapping[str, Tensor], batch_size: int) -> Iterator[tuple[str, Found]]:
    run = TrainedRun(exp_dir, ["device=cpu", "decode=greedy"])
    lang, model, _ = run.load()
    front_end = run.settings.features.build()
    decoder = run.decoder(lang)
    outputs = []
    model.get_submodule("encoder").register_forward_hook(lambda module, inputs, output: outputs.append(output))
    for names, batch in batches(clips, batch_size):
        features = Padded(*front_end(pad_sequence(batch, batch_first=True), torch.tensor(list(map(len, batch)))))
        recognitions = decoder.decode(model, features).recognitions
        for name, encoded, frames, found in zip(names, *outputs.pop(), recognitions, strict=True):
            yield name, Found(encoded[:frames], found.words)


def report(label: str, found: Mapping[str, Found], expected: Mapping[str, Found]) -> None:
    largest = max(float((each.encoded - expected[name].encoded).abs().max()) for name, each in found.items())
    differing = [name for name, each in found.items() if each.words != expected[name].words]
    same = f"{len(found) - len(differing)} of {len(found)} transcripts are the same"
    print(f"{label}: {same}, and the encoders' outputs differ by at most {largest:.1e}", flush=True)
    for name in differing:
        print(f"  {name}\n    ours:   {' '.join(found[name].words)}\n    theirs: {' '.join(expected[name].words)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="the name or the folder that was given to `asr import`")
    parser.add_argument("exp_dir", type=Path, help="the folder that `asr import` has made")
    parser.add_argument("audio", type=Path, help="a folder of recordings, such as LibriSpeech/test-clean")
    parser.add_argument("--utterances", type=int, default=200)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 1])
    options = parser.parse_args()
    clips = shortest_clips(options.audio, options.utterances)
    print(f"{len(clips)} recordings, {sum(map(len, clips.values())) / SAMPLE_RATE:.0f} s")
    start = time.process_time()
    expected = dict(theirs(options.source, clips))
    print(f"transformers in batches of {THEIR_BATCH}, {time.process_time() - start:.0f} CPU s")
    for size in options.batch_sizes:
        start = time.process_time()
        found = dict(ours(options.exp_dir, clips, size))
        report(f"asr in batches of {size}, {time.process_time() - start:.0f} CPU s", found, expected)


if __name__ == "__main__":
    main()
