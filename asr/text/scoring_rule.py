"""The normalisation that references and hypotheses both get before they are scored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from asr.text.normalise import Normaliser


@dataclass(frozen=True)
class ScoringRule:
    """Takes out of scoring the case and the punctuation that a pretrained model writes.

    Attributes:
        normalise: The function that both sides go through. With None, they are scored as they are.
        settings: The settings of that function, for messages and records.
    """

    normalise: Callable[[str], str] | None = None
    settings: Mapping[str, str] | None = None

    @classmethod
    def of(cls, normalise: Callable[[str], str], settings: Mapping[str, str]) -> "ScoringRule":
        """Return the rule for a corpus. One that states no settings comes normalised, and gets our default rules."""
        if settings:
            return cls(normalise, settings)
        return cls(Normaliser(), Normaliser().settings())

    def __call__(self, transcripts: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
        """Return each utterance's words in the form in which they are scored."""
        if self.normalise is None:
            return {name: list(words) for name, words in transcripts.items()}
        return {name: self.normalise(" ".join(words)).split() for name, words in transcripts.items()}

    def __str__(self) -> str:
        listed = ", ".join(f"{key}={value}" for key, value in (self.settings or {}).items())
        return f"references and hypotheses are both normalised before they are scored, with {listed}"
