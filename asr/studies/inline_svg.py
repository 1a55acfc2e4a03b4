"""Turns a matplotlib figure into an SVG element that behaves as part of the report's page.

matplotlib writes a stand-alone picture in fixed colours. Inside the page, the picture must also follow the light or
dark theme, carry the CSS classes by which the legend hides a system, and show a title under the mouse.
"""

import hashlib
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from markupsafe import Markup
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from asr.studies.text_tables import printable

# matplotlib takes only real colours, so charts are drawn in these stand-ins for the colours of page.css.
SERIES = "#000001"
INK = "#000002"
QUIET = "#000003"
RULE = "#000004"
TINT = "#000005"
_CSS_COLOURS = {
    SERIES: "currentColor",
    INK: "var(--ink)",
    QUIET: "var(--quiet)",
    RULE: "var(--rule)",
    TINT: "var(--tint)",
}
_XLINK_HREF = "{http://www.w3.org/1999/xlink}href"
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


@dataclass(frozen=True)
class _Description:
    css_class: str
    title: str | None
    shape_titles: Sequence[str]


class InlineSvg:
    """A matplotlib figure, with the CSS classes and hover titles of its artists. One point is one CSS pixel."""

    def __init__(self, width: float, height: float) -> None:
        self.figure = Figure(figsize=(width / 72, height / 72), dpi=72, frameon=False)
        self._descriptions: dict[str, _Description] = {}

    def describe(
        self, artist: Artist, css_class: str, title: str | None = None, shape_titles: Sequence[str] = ()
    ) -> None:
        """Give an artist CSS classes and a hover title.

        `shape_titles` are further titles, one for each marker of a line or each polygon of a collection.
        """
        identifier = f"described{len(self._descriptions)}"
        artist.set_gid(identifier)
        self._descriptions[identifier] = _Description(css_class, title, shape_titles)

    def render(self, label: str) -> Markup:
        """Return the <svg> element. `label` is what a screen reader says for it."""
        # Everything lies within the axes, and clipping paths would only lengthen the page.
        for artist in self.figure.findobj():
            artist.set_clip_on(False)
        written = io.BytesIO()
        self.figure.savefig(written, format="svg", metadata=_NO_METADATA)
        root = ElementTree.fromstring(written.getvalue())
        # All charts share one page, where an id may occur only once.
        id_prefix = "m" + hashlib.sha256(written.getvalue()).hexdigest()[:8]
        for element in root.iter():
            _adapt_to_page(element, id_prefix)
        for group in list(root.iter("g")):
            description = self._descriptions.get(group.attrib.pop("id", ""))
            if description:
                _apply(description, group)
        for definitions in root.findall("defs[style]"):  # its rule would apply to the whole page
            root.remove(definitions)
        root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": printable(label)}
        return Markup(ElementTree.tostring(root, encoding="unicode"))  # ElementTree escapes all text


def _adapt_to_page(element: ElementTree.Element, id_prefix: str) -> None:
    """Drop the XML namespaces, which HTML does not have, and put the page's colours in place of the stand-ins."""
    element.tag = element.tag.rpartition("}")[2]
    element.tail = None
    if element.tag != "text":
        element.text = None
    attributes = element.attrib
    if _XLINK_HREF in attributes:
        attributes["href"] = "#" + id_prefix + attributes.pop(_XLINK_HREF).removeprefix("#")
    if "id" in attributes and element.tag != "g":
        attributes["id"] = id_prefix + attributes["id"]
    if "style" in attributes:
        attributes["style"] = re.sub("|".join(_CSS_COLOURS), lambda found: _CSS_COLOURS[found[0]], attributes["style"])
    if "d" in attributes:  # two decimals of a pixel are plenty, and halve the size of a curve
        attributes["d"] = re.sub(r"(\.\d\d)\d+", r"\1", " ".join(attributes["d"].split()))


def _apply(description: _Description, group: ElementTree.Element) -> None:
    group.set("class", description.css_class)
    if description.shape_titles:
        shapes = group.findall(".//use") or group.findall("path")
        for shape, title in zip(shapes, description.shape_titles, strict=True):
            _add_title(shape, title)
    if description.title is not None:
        _add_title(group, description.title)


def _add_title(element: ElementTree.Element, text: str) -> None:
    title = ElementTree.Element("title")
    title.text = printable(text)
    element.insert(0, title)
