import re
import shlex
import sys

import pytest
from support import ROOT, scalars

from asr.compose import compose
from asr.settings import flatten

EXTENDING = (ROOT / "docs/extending.md").read_text()


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize("command", re.findall(r"```sh\n.*?asr (.*)\n```", EXTENDING))
def test_the_examples_of_extending(asr_command, tmp_path, monkeypatch, cache, command):
    for name, content in re.findall(r"`([\w/.]+)`:\n\n```\w+\n(.*?)```", EXTENDING, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    short = ["train.max_steps=3", "corpus.train=dev", "optim.max_change=0.05"]
    status, _, err = asr_command(*shlex.split(command), *short, f"cache_dir={cache}", "exp_dir=run")
    assert status == 0, err
    curves = scalars(tmp_path / "run")
    assert curves["change/total"][0][1] == pytest.approx(0.05) and curves["change/proposed"][0][1] > 0.1


@pytest.mark.parametrize(
    "example", re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
)
def test_the_examples_of_python(example, capsys):
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", example)


def test_every_setting_is_documented():
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    runs = ("an4/rnnt", "adam"), ("an4/tdnn", "max_change"), ("librispeech/rnnt", "lamb")
    keys = {key for recipe, name in runs for key in flatten(compose(recipe, [f"optim={name}"]).values)}
    assert [key for key in sorted(keys) if not re.search(rf"[`.]{key.rpartition('.')[2]}\b", pages)] == []


def test_links_lead_somewhere():
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
