"""The main process's time for each batch from a worker: our use of DataLoader, beside handing it the dataset as it is.

On a GPU that time is taken from launching kernels. The features are in memory, so reading costs the workers little.
"""

import statistics
import time
from collections.abc import Callable, Iterable

import torch
from timing import DEVICE, header
from torch.utils.data import DataLoader

from asr.data.batch import Batch, SpeechDataset
from asr.data.utterance import Utterance
from asr.data.workers import load_in_workers

ROUNDS = 3
CASES = {  # the shape and type of an utterance's input, utterances in a batch, and batches
    "features of 8 utterances of 3 s": ((300, 40), torch.float32, 8, 200),
    "audio of 64 utterances of 12 s": ((192_000,), torch.int16, 64, 30),
}


def main_process_ms(batches: Iterable[Batch]) -> float:
    """Return this process's CPU time for each batch, all threads included, once the first has come."""
    iterator = iter(batches)
    next(iterator).to(DEVICE)
    start = time.process_time()
    count = 0
    for batch in iterator:
        batch.to(DEVICE)
        count += 1
    return 1e3 * (time.process_time() - start) / count


def compare(shape: tuple[int, ...], dtype: torch.dtype, batch_size: int, count: int) -> dict[str, float]:
    """Return the median of `main_process_ms` for each contender. They take turns."""
    inputs = [torch.ones(shape, dtype=dtype)] * batch_size
    utterances = [Utterance(str(index), "a" * 40, "", "", 0, 1) for index in range(batch_size)]

    def encode(text: str) -> list[int]:
        return list(text.encode())

    dataset = SpeechDataset(utterances, inputs.__getitem__, encode, encode)
    batches = [list(range(batch_size))] * count
    contenders: dict[str, Callable[[], Iterable[Batch]]] = {
        "ours": lambda: load_in_workers(dataset, batches, workers=1, pin_memory=DEVICE.type == "cuda"),
        "plain": lambda: DataLoader(dataset, batch_size=None, sampler=batches, num_workers=1, prefetch_factor=4),
    }
    rounds = [{name: main_process_ms(start()) for name, start in contenders.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}


def main() -> None:
    print(header())
    for name, case in CASES.items():
        ms = compare(*case)
        print(f"{name}: ours {ms['ours']:.2f} ms, plain {ms['plain']:.2f} ms, {ms['plain'] / ms['ours']:.1f}× ours")


if __name__ == "__main__":
    main()
