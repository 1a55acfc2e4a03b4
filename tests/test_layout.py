"""The rules of docs/architecture.md, checked on the source."""

import ast
import re
import tomllib
from typing import NamedTuple

from support import ROOT

# The page's table of packages. A package may import only those of a higher layer number.
TABLE = (ROOT / "docs/architecture.md").read_text().partition("## The packages")[2].partition("\n## ")[0]
ROWS = re.findall(r"^\| (\d+) \| (.*?) \|", TABLE, re.MULTILINE)
LAYER = {name: int(depth) for depth, row in ROWS for name in re.findall(r"`(\w+)`", row)}
RUN_FILES = {"config.yaml", "run.json", "results.json", "final.pt", "checkpoints", "data_report.json", "lengths.json"}


class Source(NamedTuple):
    name: str
    package: str
    nodes: list
    imports: set


def read_source(path):
    name = path.relative_to(ROOT).as_posix()
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imports = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{name} has a relative import, which these tests would not see"
            imports |= {f"{node.module}.{alias.name}" for alias in node.names}
    return Source(name, name.removeprefix("asr/").partition("/")[0].removesuffix(".py"), nodes, imports)


SOURCES = [read_source(path) for folder in ("asr", "local") for path in (ROOT / folder).rglob("*.py")]


def importers(*modules):
    prefixes = tuple(f"{module}." for module in modules)
    return [source for source in SOURCES if any(f"{name}.".startswith(prefixes) for name in source.imports)]


def texts(nodes):
    return {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def test_the_page_lists_every_package():
    assert LAYER.keys() == {source.package for source in SOURCES} - {"__init__", "__main__"}


def test_imports_point_downward():
    wrong = [
        f"{source.name} imports asr.{package}"
        for package, depth in LAYER.items()
        for source in importers(f"asr.{package}")
        if source.package != package and LAYER.get(source.package, -1) >= depth
    ]
    assert wrong == []


def test_only_the_top_imports_the_stages():
    assert {source.package for source in importers("asr.stages")} <= {
        "commands",
        "doctor",
        "evaluation",
        "sweep",
        "compose",
        "stages",
    }


def test_only_the_stages_know_their_context():
    assert {source.package for source in importers("asr.stages.context", "asr.stages.Context")} == {"stages"}


def test_only_runs_names_the_files_of_a_runs_folder():
    naming = {
        source.package
        for source in SOURCES
        for node in source.nodes
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)
        if any(RUN_FILES & set(text.split("/")) for text in texts([node.right]))
    }
    assert naming == {"runs"}


def test_only_runs_opens_searches_or_removes_the_files_of_a_runs_folder():
    touching = re.compile(r"(\bfolder|RunFolder\(\w+\))\.(?!path\b)\w+\.(open|glob|unlink|(read|write)_(text|bytes))\(")
    assert {source.package for source in SOURCES if touching.search((ROOT / source.name).read_text())} <= {"runs"}


def test_nothing_outside_the_families_branches_on_the_family():
    names = {"chain", "ctc", "transducer"}
    assert {source.package for source in importers(*(f"asr.families.{name}" for name in names))} <= {"families"}
    comparing = [
        source.name
        for source in SOURCES
        for node in source.nodes
        if isinstance(node, ast.Compare | ast.MatchValue) and texts(ast.walk(node)) & names
    ]
    assert comparing == []


def test_hydra_stays_at_the_edge():
    users = {source.name for source in importers("hydra", "omegaconf") if source.package not in ("config", "sweep")}
    assert users == {"asr/settings/overrides.py"}
    parsers = importers("hydra.core.override_parser.overrides_parser")
    assert [source.name for source in parsers] == ["asr/settings/overrides.py"]


def test_audio_does_not_import_lhotse():
    assert "audio" not in {source.package for source in importers("lhotse")}


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "asr").rglob("*.py")}
    assert set(listed) == found | {"asr.conf", "asr.local", "asr.recipes"}
