import gzip
import json
import pickle
import resource

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from lhotse.supervision import AlignmentItem

from asr.audio.segments import as_float, read_audio
from asr.compose import compose
from asr.data.batch import SpeechDataset
from asr.data.manifests import make_cut, read_recordings, write_manifest
from asr.data.micro_batches import MicroBatchSplitter
from asr.data.utterance import Utterance
from asr.data.utterance_table import UtteranceTable, write_table
from asr.data.workers import load_in_workers
from asr.errors import UserError
from asr.runs.cache import content_digests
from asr.text.units import Units, UnitSettings

TEXT = st.sampled_from(["", "a", "é 中", "\udcff\n", "\0"])
UTTERANCES = st.builds(Utterance, TEXT, TEXT, TEXT, TEXT, st.floats(0, 9), st.floats(0, 9), st.integers(0, 3))


@given(st.lists(UTTERANCES, min_size=1, max_size=6))
def test_a_table_is_the_list_that_it_was_made_from(tmp_path_factory, utterances):
    write_table(folder := tmp_path_factory.mktemp("table") / "set", utterances)
    table = UtteranceTable(folder)
    assert list(table) == [table[index] for index in range(len(table))] == utterances and table[-1] == utterances[-1]
    chosen = pickle.loads(pickle.dumps(table[::-1].select([0, 0, len(table) - 1])))
    assert list(chosen) == [utterances[-1], utterances[-1], utterances[0]]
    assert chosen.durations.tolist() == [each.duration for each in chosen]


def test_a_manifest_is_what_lhotse_would_write(tmp_path):
    soundfile.write(tmp_path / "é.wav", np.zeros((800, 2)), 8000)
    cuts = [make_cut(name, *read_recordings([tmp_path / "é.wav"]), '中 "文"', "s", 0.01) for name in "abc"]
    cuts[1].custom, cuts[2].supervisions[0].alignment = {"x": None}, {"word": [AlignmentItem("中", 0, 0.05)]}
    write_manifest(tmp_path / "cuts.jsonl.gz", cuts)
    with gzip.open(tmp_path / "cuts.jsonl.gz") as file:
        assert list(map(json.loads, file)) == json.loads(json.dumps([cut.to_dict() for cut in cuts]))


def test_processes_read_what_one_would_and_name_a_bad_file(tmp_path, monkeypatch):
    paths = [tmp_path / f"{size}.flac" for size in range(1, 8)]
    for path in paths:
        soundfile.write(path, np.zeros(int(path.stem)), 8000)
    alone = read_recordings(paths), content_digests(tmp_path / "one", tmp_path, paths)
    monkeypatch.setattr("asr.processes._MIN_FILES_FOR_PROCESSES", 0)
    monkeypatch.setattr("asr.processes._CHUNK", 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert (read_recordings(paths), content_digests(tmp_path / "two", tmp_path, paths)) == alone
    paths[3].write_text("no audio")
    with pytest.raises(UserError, match=r"1 audio file.*4\.flac"):
        read_recordings(paths)
    with pytest.raises(UserError, match="one cannot be read"):
        content_digests(tmp_path / "two", tmp_path, [*paths, tmp_path / "one"])


@given(
    st.lists(st.tuples(st.floats(0.1, 20), st.integers(0, 80)), min_size=1, max_size=40),
    st.none() | st.integers(1, 20),
    st.none() | st.floats(5, 300),
    st.none() | st.floats(1e4, 1e6),
)
def test_micro_batches_hold_the_batch_within_every_limit(sizes, utterances, seconds, cells):
    def fits(members):
        padded = len(members) * max(sizes[index][0] for index in members)
        lattice = 100 * padded * (1 + max(sizes[index][1] for index in members))
        limits = (len(members), utterances), (padded, seconds), (lattice, cells)
        return all(limit is None or size <= limit * (1 + 1e-9) for size, limit in limits)

    splitter = MicroBatchSplitter(*map(np.array, zip(*sizes, strict=True)), utterances, seconds, cells)
    micro_batches = splitter.split(batch := list(range(len(sizes))))
    assert sorted(index for members in micro_batches for index in members) == batch
    assert all(len(members) == 1 or fits(members) for members in micro_batches)
    assert micro_batches == [batch] or not fits(batch)


def test_micro_batches_are_even_and_the_largest_are_found():
    splitter = MicroBatchSplitter(np.arange(1.0, 11), np.array([1, 1, 1, 1, 500, 1, 1, 1, 1, 1]), max_utterances=9)
    assert splitter.split(list(range(10))) == [[9, 8, 7, 6, 5], [4, 3, 2, 1, 0]]
    assert splitter.largest([[0, 1, 2], [3, 4], [5, 6, 7], [9]]) == [[5, 6, 7], [3, 4]]


@pytest.mark.parametrize("settings", [UnitSettings("char"), UnitSettings("sentencepiece", 13)])
def test_labels_are_counted_as_they_are_encoded(settings):
    texts = ["the cat  sat", "", "a cat and the hat"] * 3
    units, utterances = Units.fit(texts, settings), [Utterance("", text, "", "", 0, 1) for text in texts]
    counts = SpeechDataset(utterances, None, units.encode).label_counts()
    assert counts.tolist() == [len(units.encode(text)) for text in texts]


def dataset_of(inputs, read=None):
    utterances = [Utterance(str(len(x)), "a" * index, "", "", 0, len(x)) for index, x in enumerate(inputs)]
    return SpeechDataset(utterances, read or inputs.__getitem__, lambda text: list(text.encode()))


def assert_same_batches(found, expected):
    for batch, wanted in zip(found, expected, strict=True):
        assert batch.ids == wanted.ids
        for part in "inputs", "tokens":
            torch.testing.assert_close(vars(getattr(batch, part)), vars(getattr(wanted, part)), atol=0, rtol=0)


@pytest.mark.parametrize(("workers", "frame"), [(1, ()), (2, (5,))])
def test_workers_give_the_batches_that_this_process_would_read(workers, frame, capsys):
    dataset = dataset_of([torch.randn(size, *frame) for size in (0, 1, 300, 40, 7, 300_000)])
    draw = np.random.default_rng(0)
    batches = [[0], *(draw.integers(0, 6, draw.integers(1, 4)).tolist() for _ in range(20))]
    found = list(load_in_workers(dataset, batches, workers, pin_memory=False))
    assert_same_batches(found, [dataset[indices] for indices in batches])
    assert {batch.inputs.values.is_shared() for batch in found} == {False, True}
    assert "warning" not in capsys.readouterr().err


def test_workers_without_shared_memory_warn_once_and_go_on(capsys):
    inputs = [torch.randn(size) for size in (300_000, 400_000)]

    def read_with_little_room(index):  # shared memory is a file, so this limit refuses it as a full /dev/shm does
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, resource.RLIM_INFINITY))
        return inputs[index]

    batches = [[0], [1, 0], [1]]
    found = list(load_in_workers(dataset_of(inputs, read_with_little_room), batches, 1, pin_memory=False))
    assert_same_batches(found, [dataset_of(inputs)[indices] for indices in batches])
    assert capsys.readouterr().err.count("Enlarge /dev/shm") == 1


def test_16_bit_audio_travels_as_such_and_mixes_with_other(tmp_path):
    utterances = []
    for number, subtype in enumerate(["PCM_16", "PCM_16", "PCM_24"]):
        soundfile.write(
            path := tmp_path / f"{number}.flac", np.random.default_rng(0).uniform(-1, 1, 800), 8000, subtype
        )
        utterances.append(Utterance(str(number), "", "", str(path), 0, 0.1 - number / 100))
    dataset = SpeechDataset(utterances, lambda index: read_audio(utterances[index], 8000, compact=True), list)
    batches = list(load_in_workers(dataset, [[0, 1], [2, 1]], 1, pin_memory=False))
    assert [batch.inputs.values.dtype for batch in batches] == [torch.int16, torch.float32]
    for batch in batches:
        for name, row, size in zip(batch.ids, as_float(batch.inputs.values), batch.inputs.lengths, strict=True):
            assert torch.equal(row[:size], read_audio(utterances[int(name)], 8000)) and not row[size:].any()
    (tmp_path / "1.flac").write_text("damaged")
    with pytest.raises(UserError, match=r"^\S+1\.flac .* cannot be read"):
        list(load_in_workers(dataset, [[0, 1]], 1, pin_memory=False))


@pytest.mark.parametrize(
    ("workers", "device", "cores", "ranks", "expected"),
    [(None, "cpu", 16, 1, 0), (None, "cuda", 16, 1, 15), (None, "cuda", 16, 4, 3), (None, "cuda", 64, 1, 20),
     (None, "cuda", 2, 4, 0), (0, "cuda", 16, 1, 0), (3, "cpu", 16, 1, 3)],
)  # fmt: skip
def test_a_gpu_gets_workers_unless_told_otherwise(monkeypatch, workers, device, cores, ranks, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    settings = compose("an4/tdnn", [] if workers is None else [f"train.workers={workers}"]).train
    assert settings.worker_count(torch.device(device), ranks) == expected


@given(st.lists(st.text("ab é\t\u3000\udce9", max_size=9), min_size=2, max_size=9))
def test_a_table_sums_over_words_as_python_splits_them(tmp_path, monkeypatch, texts):
    monkeypatch.setattr("asr.data.utterance_table._TEXTS_AT_A_TIME", 3)
    write_table(tmp_path, [Utterance("an id", text, "a speaker", "a path", 0, 1) for text in texts])
    sums = UtteranceTable(tmp_path)[1:].sum_over_words(lambda word: 100 + len(word))
    assert sums.tolist() == [sum(100 + len(word) for word in text.split()) for text in texts[1:]]
