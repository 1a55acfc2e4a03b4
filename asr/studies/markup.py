"""HTML and SVG in which every string is escaped, unless `tag` itself made it."""

import html
from collections.abc import Iterable

from asr.studies.text_tables import printable

Content = str | Iterable["Content"] | None


class Markup(str):
    pass


def tag(name: str, *children: Content, **attributes: str | float | None) -> Markup:
    """An underscore in an attribute's name is a hyphen, and is dropped at its end, as in class_."""
    given = "".join(_attribute(key, value) for key, value in attributes.items() if value is not None)
    if name in ("meta", "input"):
        return Markup(f"<{name}{given}>")
    return Markup(f"<{name}{given}>{_joined(children)}</{name}>")


def _attribute(key: str, value: str | float) -> str:
    name, text = key.rstrip("_").replace("_", "-"), html.escape(value) if isinstance(value, str) else f"{value:.5g}"
    return f' {name}="{text}"'


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(printable(content))
    return "".join(map(_joined, content or ()))
