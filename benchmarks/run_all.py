"""Runs every benchmark beside its peer, on a GPU if there is one. docs/speed.md has the current figures."""

import argparse
import subprocess
import sys
from pathlib import Path

NAMES = (
    "transducer_loss",
    "joint_on_cpu",
    "lstm",
    "whole_step",
    "chain_step",
    "conformer_step",
    "loader",
    "flac_training",
    "greedy_search",
    "edit_distance",
    "long_scoring",
    "denominator",
    "optimizers",
    "natural_gradient",
    "logging_cost",
    "startup",
    "large_import",
    "cache_checks",
    "graphs",
    "long_audio",
    "streaming",
    "digital_silence",
)


def main() -> None:
    parser = argparse.ArgumentParser("./run.sh benchmark", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these, of {', '.join(NAMES)}")
    parser.add_argument("--corpus", help="LibriSpeech's folder, for flac_training and chain_step")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"there is no benchmark '{unknown[0]}'. Choose from {', '.join(NAMES)}.")
    failed = []
    for name in options.names or NAMES:
        print(f"\n== {name}", flush=True)
        takes_corpus = name in ("flac_training", "chain_step")
        arguments = [f"--corpus={options.corpus}"] if takes_corpus and options.corpus else []
        # Each has a process of its own, so that none inherits another's memory or caches.
        command = [sys.executable, str(Path(__file__).with_name(f"{name}.py")), *arguments]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        if done.returncode:
            failed.append(name)
            print(done.stderr, file=sys.stderr, flush=True)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
