"""What TensorBoard shows besides the curves: the opening layout, a run's settings, pictures and text."""

import html
import json
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import summary_v2 as hparams
from torch.utils.tensorboard import summary

_PNG_SIZE_OFFSET = 16


def layout() -> Summary:
    """Return the charts of the Custom Scalars tab."""

    def lines(*patterns: str) -> list[Any]:
        return ["Multiline", [f"^{pattern}$" for pattern in patterns]]

    return summary.custom_scalars(
        {
            "Change of the weights": {
                "Proposed and applied": lines("change/proposed", "change/total"),
                "Factors of the clip and the whole-model cap": lines("grad/clip_factor", "change/model_factor"),
            },
            "Progress": {
                "Loss": lines("train/.*loss", "dev/loss"),
                "Error rates": lines("dev/wer", "dev/cer", "further/.*/wer"),
            },
            "Speed": {
                "Seconds of a step, and of its wait for data": lines("speed/step_seconds", "speed/data_wait_seconds"),
                "Seconds of audio in a second": lines("speed/audio_seconds_per_second"),
            },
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
    """Return each (id, reference, hypothesis) as text."""
    text = "\n\n".join(f"{name}\nref: {' '.join(ref)}\nhyp: {' '.join(hyp)}" for name, ref, hyp in samples)
    return preformatted(tag, text)


def preformatted(tag: str, text: str) -> Summary:
    """Return text that is shown as it is. It is escaped, since TensorBoard renders Markdown and HTML."""
    return summary.text(tag, f"<pre>{html.escape(text)}</pre>")


def table(tag: str, rows: Sequence[Sequence[str]]) -> Summary:
    """Return a table whose first row holds the headings. It is HTML, inside which TensorBoard renders no Markdown."""

    def row(cells: Sequence[str], element: str) -> str:
        return "<tr>" + "".join(f"<{element}>{html.escape(cell)}</{element}>" for cell in cells) + "</tr>"

    body = "".join(row(cells, "td") for cells in rows[1:])
    text = summary.text(tag, f"<table><thead>{row(rows[0], 'th')}</thead><tbody>{body}</tbody></table>")
    # torch adds a suffix to the tag, and stores the text as an array, around which TensorBoard draws another table.
    text.value[0].tag = tag
    text.value[0].tensor.tensor_shape.Clear()
    return text


def picture(tag: str, png: bytes) -> Summary:
    """Return the content of a PNG file as an image."""
    width, height = struct.unpack_from(">II", png, _PNG_SIZE_OFFSET)
    image = Summary.Image(height=height, width=width, colorspace=4, encoded_image_string=png)
    return Summary(value=[Summary.Value(tag=tag, image=image)])
