import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, clean_environment


def test_every_triton_kernel_compiles_for_sm90():
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_for_sm90.py")
    done = subprocess.run([sys.executable, script], env=clean_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    compiled = json.loads(done.stdout)
    modules = [ast.parse(path.read_text()) for path in (ROOT / "asr/ops").rglob("gpu*.py")]
    jitted = [
        node
        for module in modules
        for node in module.body
        if any(ast.unparse(decorator).startswith("triton.jit") for decorator in getattr(node, "decorator_list", ()))
    ]
    helpers = {node.id for function in jitted for node in ast.walk(function) if isinstance(node, ast.Name)}
    assert compiled.keys() >= {function.name for function in jitted} - helpers
    variants, vectorised = compiled["over_blocks"]
    assert vectorised == variants == 14
