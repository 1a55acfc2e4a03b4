"""The transcripts of one set in a run's folder, with the record of what they were decoded from."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from asr.files import read_json, write_json, write_text
from asr.runs.migrations import upgrade_decoding
from asr.scoring import write_transcripts
from asr.text.lm_settings import LmSettings

Weights = tuple[int, float]  # an LM weight and a word insertion penalty
Transcripts = Mapping[str, list[str]]  # the words of each utterance
Sweep = Mapping[Weights | None, Transcripts]


def weights_label(weights: Weights) -> str:
    """Return the weights as they stand in file names, as in Kaldi's wer_10_0.5."""
    lm_weight, penalty = weights
    return f"{lm_weight}_{penalty}"


def as_stored(value: object) -> object:
    """Return a value as it comes back from a JSON file, where tuples are lists."""
    return json.loads(json.dumps(value))


class DecodedSet:
    """The files in a folder such as decode/dev."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.hypotheses = path / "hyp.txt"
        self.references = path / "ref.txt"
        self.speakers = path / "utt2spk"
        self.scoring = path / "scoring_kaldi"
        self.lattices = path / "lattices.npz"
        self._sweep = path / "sweep"
        self._record = path / "done.json"

    def first_pass(self) -> "DecodedSet":
        """Return the transcripts from before rescoring. They are complete only if the set was rescored."""
        return DecodedSet(self.path / "first_pass")

    def is_complete(self) -> bool:
        """Return whether a decoding has written all of its files."""
        return all(path.exists() for path in (self._record, self.hypotheses, self.references, self.speakers))

    def read_record(self) -> dict[str, Any]:
        """Read what the transcripts were decoded from. The record is empty if the set has not been decoded."""
        return dict(read_json(self._record)) if self._record.exists() else {}

    def was_decoded_from(self, record: Mapping[str, Any]) -> bool:
        """Return whether the set is complete, and its record holds these entries."""
        if not self.is_complete():
            return False
        stored = upgrade_decoding(self.read_record())
        if stored.get("lm"):  # the keys that were added since had their defaults
            stored["lm"] = LmSettings().record() | stored["lm"]
        if stored.get("rescoring") and not self.first_pass().is_complete():
            return False
        return all(as_stored(stored.get(key)) == as_stored(value) for key, value in record.items())

    def chosen_weights(self) -> Weights | None:
        """Return the LM weight and insertion penalty of hyp.txt, if the decoding swept them."""
        chosen = self.read_record().get("weights")
        return (chosen[0], chosen[1]) if chosen else None

    def swept_files(self) -> list[Path]:
        """Return the transcript file of each pair of weights. Its stem is the `weights_label`."""
        return sorted(self._sweep.glob("*.txt"))

    def write_swept_score(self, metric: str, label: str, lines: Iterable[str]) -> None:
        """Write the summary of a metric for the weights with this `weights_label`, such as Kaldi's wer_10_0.5."""
        write_text(self.scoring / f"{metric}_{label}", "".join(f"{line}\n" for line in lines))

    def write(
        self,
        hypotheses: Sweep,
        chosen: Weights | None,
        references: Transcripts,
        speakers: Mapping[str, str],
        record: Mapping[str, Any],
        first_pass: tuple[Sweep, Weights | None] | None = None,
    ) -> None:
        """Replace an earlier decoding and its scores. The record is written last, and marks the set as complete.

        `first_pass` has the hypotheses and the chosen weights from before rescoring.
        """
        self._record.unlink(missing_ok=True)
        for outdated in self.scoring, self._sweep, self.first_pass().path:
            shutil.rmtree(outdated, ignore_errors=True)
        if first_pass:
            self.first_pass().write(*first_pass, references, speakers, {"version": record["version"]})
        for weights, transcripts in hypotheses.items():
            if weights:
                write_transcripts(self._sweep / f"{weights_label(weights)}.txt", transcripts)
        write_transcripts(self.hypotheses, hypotheses[chosen])
        write_transcripts(self.references, references)
        write_transcripts(self.speakers, {name: [speaker] for name, speaker in speakers.items()})
        write_json(self._record, {**record, "weights": chosen} if chosen else record)
