"""The CER and the detail files of one utterance of 20,000 words: `asr score`'s time and memory, beside kaldialign."""

import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kaldialign
from long_audio import ASR, REPORT_PEAK

WORDS = 20_000
WORD_ERROR_RATE = 0.1


def made_words() -> tuple[list[str], list[str]]:
    """Return a reference of random words, and a hypothesis in which some of them are replaced."""
    draw = random.Random(0)
    vocabulary = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 8))) for _ in range(5000)]
    ref = draw.choices(vocabulary, k=WORDS)
    hyp = [draw.choice(vocabulary) if draw.random() < WORD_ERROR_RATE else word for word in ref]
    return ref, hyp


def main() -> None:
    ref, hyp = made_words()
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "ref").write_text(f"talk {' '.join(ref)}\n")
        Path(scratch, "hyp").write_text(f"talk {' '.join(hyp)}\n")
        command = [sys.executable, "-c", REPORT_PEAK, *ASR, "score", "ref", "hyp", "--cer", "--out", "details"]
        started = time.perf_counter()
        done = subprocess.run(command, cwd=scratch, check=True, stdout=subprocess.PIPE, text=True)
        seconds = time.perf_counter() - started
    summary, *_, peak_kib = done.stdout.splitlines()
    print(f"{summary}\ncounting and aligning: {seconds:.0f} s, peak memory {int(peak_kib) / 1024:.0f} MiB")

    # kaldialign's alignment keeps the whole table, which has ten billion cells here.
    started = time.perf_counter()
    errors = kaldialign.edit_distance("".join(ref), "".join(hyp))["total"]
    peer_seconds = time.perf_counter() - started
    print(f"kaldialign, counting alone: {errors} errors in {peer_seconds:.0f} s: {peer_seconds / seconds:.2f}× as fast")


if __name__ == "__main__":
    main()
