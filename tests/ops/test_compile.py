import json
import re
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
    source = "".join(path.read_text() for path in (ROOT / "asr/ops").rglob("gpu*.py"))
    launchable = {
        name
        for name, body in re.findall(r"@triton.jit.*\ndef (\w+)\((?s:(.*?))\n\n\n", source + "\n\n")
        if re.search("tl.store|program_id", body)
    }
    assert compiled.keys() == launchable - {"_pass"}
    variants, vectorised = compiled["over_blocks"]
    assert vectorised == variants == 14
