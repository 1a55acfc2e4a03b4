import functools
import logging
import re
import runpy
import shlex
import sys

import pytest
import yaml
from support import ROOT, scalars

from asr.compose import compose
from asr.settings import flatten
from asr.settings.sections import SECTIONS

EXTENDING = (ROOT / "docs/extending.md").read_text()
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = runpy.run_path(ROOT / "docs/write_settings.py")
FILE_SUFFIXES = (
    ".md", ".py", ".json", ".jsonl", ".txt", ".yaml", ".onnx", ".int8",
    ".weights", ".pt", ".csv", ".tsv", ".log", ".safetensors",
)  # fmt: skip
NOT_SETTINGS = {"encoder.input_norm", "encoder.norm", "encoder.subsampler"}  # names of parameters


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.slow
@pytest.mark.parametrize("command", re.findall(r"```sh\n.*?asr (.*)\n```", EXTENDING))
def test_the_examples_of_extending(asr_command, tmp_path, monkeypatch, cache, command):
    for name, content in re.findall(r"`([\w/.]+)`:\n\n```\w+\n(.*?)```", EXTENDING, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    short = ["train.max_steps=3", "corpus.train=dev", "optim.max_change=0.05"]
    short += ["corpus.test=dev", "decode.max_active=50"]  # an untrained chain model keeps every path alive
    status, _, err = asr_command(*shlex.split(command), *short, f"cache_dir={cache}", "exp_dir=run")
    assert status == 0, err
    curves = scalars(tmp_path / "run")
    assert curves["change/total"][0][1] == pytest.approx(0.05) and curves["change/proposed"][0][1] > 0.1


@pytest.mark.parametrize(
    "example", re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
)
def test_the_examples_of_python(example, capsys, monkeypatch):
    logger = logging.getLogger("asr")  # an example changes it
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", example)


@functools.cache
def known_keys():
    """Every key of every class that conf/ names, and of the classes in the docs' own examples."""
    keys = set()
    for section in SECTIONS:
        keys |= {f"{section}.{key}" for fields in REFERENCE["classes"](section).values() for key in fields}
    for section, content in re.findall(r"`my_conf/(\w+)/\w+\.yaml`:\n\n```yaml\n(.*?)```", EXTENDING, re.DOTALL):
        keys |= {f"{section}.{key}" for key in yaml.safe_load(content)}
    return keys


def unknown_keys(page):
    """Find the words that look like SECTION.KEY but are none. Python's examples have objects with such names."""
    page = re.sub(r"```python\n.*?```", "", page, flags=re.DOTALL)
    named = re.findall(rf"(?<![\w./*-])(?:{'|'.join(SECTIONS)})\.[a-z_][a-z_0-9]*\b(?![(*]|\.[*\d])", page)
    return sorted({name for name in named if not name.endswith(FILE_SUFFIXES)} - known_keys() - NOT_SETTINGS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_name_only_keys_that_exist(page):
    assert unknown_keys(page.read_text()) == []


def test_an_invented_key_is_found():
    page = "Set `decode.width`, `decode.beam` or\n```sh\n./run.sh train.dropout=0.1 model.beam=2 model.width=8\n```"
    assert unknown_keys(page) == ["decode.width", "model.beam", "train.dropout"]


def test_the_settings_reference_is_up_to_date():
    assert REFERENCE["page"]() == (ROOT / "docs/settings.md").read_text(), "run docs/write_settings.py"


@pytest.mark.parametrize("recipe", ["an4/rnnt", "an4/tdnn", "librispeech/rnnt"])
def test_the_reference_explains_every_key_of_a_recipe(recipe):
    rows = re.findall(r"^\| `([\w.]+)` \| .* \| (.*) \|$", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    assert [key for key, meaning in rows if not meaning] == []
    keys = {".".join(key.split(".")[:2]) for key in flatten(compose(recipe, []).values)}
    assert keys - {key for key, _ in rows} == set()


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert broken == []
