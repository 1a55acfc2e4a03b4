"""Finds out which code, packages and hardware a run uses."""

import hashlib
import json
import os
import platform
import subprocess
from functools import cache
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import torch

import asr
from asr.devices import device_name


@cache
def package_versions() -> dict[str, str]:
    """Return the version of every installed package, by its name. A process keeps the packages that it began with."""
    described = (package.metadata for package in metadata.distributions())
    return dict(sorted({each["Name"]: each["Version"] for each in described if "Name" in each}.items()))


def code_version() -> dict[str, Any]:
    """Return the version of asr, a digest of its source and, where it is known, its commit."""
    package = Path(asr.__file__).parent
    # In a checkout, local/ lies beside the package; installed, inside it.
    files = {*package.rglob("*.py"), *Path(str(resources.files("asr.local"))).glob("*.py")}
    contents = sorted(path.read_bytes() for path in files if path.parent.name not in ("conf", "recipes"))
    source = hashlib.sha256(b"".join(contents)).hexdigest()[:16]
    commit = None
    modified = None
    if (package.parent / ".git").exists():
        commit = _git(package, "rev-parse", "HEAD")
        status = _git(package, "status", "--porcelain", "-uno")
        modified = None if status is None else bool(status)
    else:  # pip records the commit of a package that it installs from a git URL
        origin = next((found.read_text("direct_url.json") for found in metadata.distributions(name="asr")), None)
        commit = json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
    return {"version": asr.__version__, "commit": commit, "modified": modified, "source_sha256": source}


def provenance(device: torch.device) -> dict[str, Any]:
    """Return the entries of run.json that describe the code, the packages and the hardware."""
    hardware = {"device": device_name(device), "cpus": os.cpu_count(), "platform": platform.platform()}
    return {
        "code": code_version(),
        "python": platform.python_version(),
        "hardware": hardware,
        "packages": package_versions(),
    }


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        return subprocess.run(
            ["git", *arguments], cwd=folder, capture_output=True, text=True, check=True
        ).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
