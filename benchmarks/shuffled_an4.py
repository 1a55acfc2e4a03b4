"""Copies AN4 with some of its training transcripts given to the wrong utterances, for docs/study.md."""

import argparse
import random
import shutil
from pathlib import Path

from asr.local.an4 import An4


def wrong_transcripts(transcripts: dict[str, str], share: float, seed: int) -> dict[str, str]:
    """Draw this share of the utterances, and return for each the transcript of the next one that was drawn."""
    drawn = random.Random(seed).sample(sorted(transcripts), round(share * len(transcripts)))
    following = drawn[1:] + drawn[:1]
    return {name: transcripts[other] for name, other in zip(drawn, following, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder with AN4's etc and wav")
    parser.add_argument("copy", type=Path, help="a new folder, to be given as corpus.root")
    parser.add_argument("--share", type=float, default=0.05, help="the fraction of the training set to shuffle")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()

    # The dev speakers are listed in the same file as the training set, and must keep their transcripts.
    training_set = An4().prepare(options.source)["train"]
    transcripts = {cut.id: cut.supervisions[0].text for cut in training_set}
    wrong = wrong_transcripts(transcripts, options.share, options.seed)

    shutil.copytree(options.source, options.copy, copy_function=shutil.copyfile)
    path = options.copy / "etc/an4_train.transcription"
    lines = []
    for line in path.read_text().splitlines():
        name = line.rpartition("(")[2].strip(") ")
        lines.append(f"<s> {wrong[name]} </s> ({name})" if name in wrong else line)
    path.write_text("\n".join(lines) + "\n")
    changed = sum(text != transcripts[name] for name, text in wrong.items())
    print(f"{changed} of {len(transcripts)} training transcripts are now wrong")


if __name__ == "__main__":
    main()
