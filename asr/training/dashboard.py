"""What TensorBoard shows besides the curves: the opening layout, a run's settings and sample transcripts."""

import html
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import summary_v2 as hparams
from torch.utils.tensorboard import summary


def layout() -> Summary:
    """Return the charts of the Custom Scalars tab."""

    def lines(*patterns: str) -> list[Any]:
        return ["Multiline", [f"^{pattern}$" for pattern in patterns]]

    return summary.custom_scalars(
        {
            "Change of the weights": {
                "Proposed and applied": lines("change/proposed", "change/total"),
                "Factors of the clip and the whole-model cap": lines("grad/clip_factor", "change/model_factor"),
                "Applied, by layer": lines("change/layer/.*"),
                "Per-layer cap factors": lines("layer_cap_factor/.*"),
            },
            "Progress": {"Loss": lines("train/.*loss", "dev/loss"), "Error rates": lines("dev/wer", "dev/cer")},
        }
    )


def settings_entry(name: str, settings: Mapping[str, Any]) -> Summary:
    """Return the run's row in the HParams table. Lists and infinity become text, since it has no cells for them."""

    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value)
        return value if isinstance(value, bool | int | str) else json.dumps(value)

    entry = hparams.hparams_pb({key: cell(value) for key, value in settings.items()}, trial_id=name)
    return Summary.FromString(entry.SerializeToString())


def scalars(values: Mapping[str, float]) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])


def transcripts(tag: str, samples: Iterable[tuple[str, Sequence[str], Sequence[str]]]) -> Summary:
    """Return each (id, reference, hypothesis) as text. It is escaped, since TensorBoard renders Markdown and HTML."""
    text = "\n\n".join(f"{name}\nref: {' '.join(ref)}\nhyp: {' '.join(hyp)}" for name, ref, hyp in samples)
    return summary.text(tag, f"<pre>{html.escape(text)}</pre>")
