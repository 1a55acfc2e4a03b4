"""What one part of the report has found."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Finding:
    """The outcome of one part. A part that does not apply to this machine is "skipped", which is no failure."""

    status: Literal["ok", "failed", "skipped"]
    summary: str  # one sentence, for report.md
    figures: dict[str, Any] = field(default_factory=dict)  # for report.json

    @classmethod
    def of(cls, passed: bool, summary: str, **figures: Any) -> "Finding":
        """Return the finding of a part that has run."""
        return cls("ok" if passed else "failed", summary, figures)
