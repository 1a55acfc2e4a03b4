"""The program that stores a release's cache entries, but for those that hold the corpus's full path.

    python tests/released/stored_cache.py tests/released/COMMIT

Run it with that release installed. It uses only public names.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

from asr.cli import main

STAGES = ("features", "lang", "graph")
_COMMON = "corpus.root=corpus cache_dir=cache device=cpu features.num_mel_bins=4 --stop-stage lang"
COMMANDS = [["run", f"an4/{family}", f"exp_dir={family}", *_COMMON.split()] for family in ("rnnt", "tdnn")]

if __name__ == "__main__":
    from stored_runs import write_corpus

    target = Path(sys.argv[1]).resolve() / "cache"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_corpus(Path("corpus"))
        for command in COMMANDS:
            assert main(command) == 0
        for stage in STAGES:
            shutil.copytree(Path("cache", stage), target / stage, ignore=shutil.ignore_patterns("*.lock"))
