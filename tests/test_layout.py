import ast
import tomllib

from support import ROOT

LAYERS = [
    {"__main__", "cli", "commands", "compose", "doctor", "sweep"},
    {"stages", "settings", "recognizer", "export", "studies"},
    {"training", "inference"},
    {"criteria", "search", "local", "kernel_choice"},
    {"corpora", "data", "features", "text", "graphs", "models", "optim", "parallel", "scoring"},
    {"audio", "ops"},
    {"__init__", "child_process", "devices", "errors", "files", "processes", "progress", "seeds"},
]
LAYER = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def sources():
    for folder in "asr", "local":
        for path in (ROOT / folder).rglob("*.py"):
            room = "local" if folder == "local" else path.relative_to(ROOT / "asr").parts[0].removesuffix(".py")
            imports = set()
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    imports |= {prefix + alias.name for alias in node.names}
            yield path, room, imports


def test_imports_point_downward():
    for path, room, imports in sources():
        for name in imports:
            if name.startswith("asr.") and name != "asr.__version__":
                assert LAYER[name.split(".")[1]] >= LAYER[room], f"{path} imports {name}"


def test_hydra_stays_at_the_edge():
    users = {
        room for _, room, imports in sources() if {name.split(".")[0] for name in imports} & {"hydra", "omegaconf"}
    }
    assert users - {"sweep"} == {"compose"}


def test_audio_does_not_import_lhotse():
    for path, room, imports in sources():
        assert room != "audio" or not any(name.startswith("lhotse") for name in imports), path


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "asr").rglob("*.py")}
    assert set(listed) == found | {"asr.conf", "asr.local", "asr.recipes"}
