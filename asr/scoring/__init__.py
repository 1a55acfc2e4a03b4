"""WER, CER and their reports, as Kaldi defines them."""

from asr.scoring.alignment import align
from asr.scoring.bootstrap import Interval, bootstrap_interval, describe_rate
from asr.scoring.details import write_details
from asr.scoring.error_rate import Score, score
from asr.scoring.transcripts import read_transcripts, write_transcripts

__all__ = [
    "Interval",
    "Score",
    "align",
    "bootstrap_interval",
    "describe_rate",
    "read_transcripts",
    "score",
    "write_details",
    "write_transcripts",
]
