"""Keeps the lattices of a set in a file, so that other weights or another LM need no new search."""

import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn

from asr.data.batch import SpeechDataset
from asr.files import atomic, check_format
from asr.inference.decoding import Decoder
from asr.inference.sets import DecodedWholeSet, decode_lattices, decode_whole_set, lattice_key
from asr.progress import note, warn
from asr.search.lattice import LINK, Lattice

FORMAT = 1
_COLUMNS = ("source", "target", "word", "graph", "acoustic")


def decode_keeping_lattices(
    decoder: Decoder,
    model: nn.Module,
    dataset: SpeechDataset,
    batch_seconds: float,
    device: torch.device,
    name: str,
    places: Callable[[str], list[Path]],
) -> DecodedWholeSet:
    """Decode as `decode_whole_set` does, but from the lattices of the same search if they have been kept.

    `places` gives the files that may hold the lattices with a key. New ones are written to the first.
    """
    key = lattice_key(decoder, model, dataset)
    if key and (kept := find_lattices(places(key), key)):
        path, lattices = kept
        note(f"using the lattices in {path}")
        return decode_lattices(decoder, lattices, name)
    found = decode_whole_set(decoder, model, dataset, batch_seconds, device, name)
    if key:
        write_lattices(places(key)[0], key, found.lattices)
    return found


def write_lattices(path: Path, key: str, lattices: Mapping[str, Lattice]) -> None:
    """Write compact lattices, by utterance. `key` is a fingerprint of all that they depend on."""
    links = np.concatenate([np.zeros(0, LINK), *(each.links for each in lattices.values())])
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(
            file,
            allow_pickle=False,
            format=FORMAT,
            key=key,
            ids=np.array(list(lattices), str),
            complete=np.array([each.complete for each in lattices.values()], bool),
            link_counts=np.array([len(each.links) for each in lattices.values()], int),
            node_counts=np.array([len(each.final) for each in lattices.values()], int),
            final=np.concatenate([np.zeros(0), *(each.final for each in lattices.values())]),
            **{name: links[name] for name in _COLUMNS},
        )


def find_lattices(paths: Iterable[Path], key: str) -> tuple[Path, dict[str, Lattice]] | None:
    """Return the first of the files that holds the lattices with this key, and those lattices."""
    for path in filter(Path.is_file, paths):
        try:
            lattices = _read(path, key)
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, NotImplementedError, RuntimeError, OSError):
            warn(f"{path} is damaged, so its lattices are not used")
            continue
        if lattices is not None:
            return path, lattices
    return None


def _read(path: Path, key: str) -> dict[str, Lattice] | None:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
        if zipfile.ZipFile(file).testzip():
            raise zipfile.BadZipFile
        check_format(path, stored["format"].item(), FORMAT)
        if stored["key"].item() != key:
            return None
        links = np.zeros(stored["link_counts"].sum(), LINK)
        for name in _COLUMNS:
            links[name] = stored[name]
        parts = zip(
            np.split(links, stored["link_counts"].cumsum()),
            np.split(stored["final"], stored["node_counts"].cumsum()),
            stored["complete"].tolist(),
            strict=False,
        )
        return {name: Lattice.without_frames(*part) for name, part in zip(stored["ids"].tolist(), parts, strict=True)}
