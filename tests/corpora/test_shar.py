"""Shar shards give each utterance the audio that lhotse itself reads from them, and faults in them are named."""

import gzip
import json
import os
import tarfile

import av
import numpy as np
import own_data
import pytest
import soundfile
from lhotse import CutSet, Fbank, NumpyFilesWriter, Recording, RecordingSet, SupervisionSegment, SupervisionSet
from shar_support import tone_cuts, write_shar

from asr.audio.segments import read_audio
from asr.corpora import shard_index
from asr.corpora.lhotse_backend import preferring_libsndfile
from asr.data.manifests import write_manifest
from asr.errors import UserError


@pytest.fixture
def shar(tmp_path):
    return write_shar(tmp_path / "shar", tone_cuts(tmp_path / "audio", 5))


@pytest.fixture
def clips(tmp_path):
    return lambda path, **settings: own_data.clips(path, tmp_path / "store", **settings)


def samples_of(clip):
    return read_audio(clip.utterance(), clip.probe.sample_rate).numpy()


def talk(tmp_path, channels=1):
    """A recording whose second supervision lies inside its first, and whose third overlaps that."""
    soundfile.write(tmp_path / "talk.wav", np.random.default_rng(0).uniform(-0.3, 0.3, (16000, channels)), 8000)
    spans = (0.1, 1.0), (0.3, 0.4), (0.9, 0.8)
    supervisions = [
        SupervisionSegment(f"t{number}", "talk", *span, number % channels, text="go " * (number + 1))
        for number, span in enumerate(spans)
    ]
    recordings = RecordingSet([Recording.from_file(tmp_path / "talk.wav")])
    return CutSet.from_manifests(recordings, SupervisionSet(supervisions)).to_eager()


@pytest.mark.parametrize(
    ("audio_format", "shard_size"), [("wav", 2), ("flac", None), ("mp3", 2), ("opus", 2), ("original", 2)]
)
def test_every_format_is_read_in_place_as_lhotse_reads_it(tmp_path, clips, audio_format, shard_size):
    folder = write_shar(tmp_path / "shar", tone_cuts(tmp_path / "audio", 3), audio_format, shard_size)
    found = clips(folder)
    with preferring_libsndfile():
        for clip, cut in zip(found, sorted(CutSet.from_shar(in_dir=folder), key=lambda cut: cut.id), strict=True):
            (supervision,) = cut.supervisions
            assert (clip.id, clip.text, clip.speaker) == (supervision.id, supervision.text, supervision.speaker)
            np.testing.assert_allclose(samples_of(clip), cut.load_audio()[0], atol=1e-4)
    assert not (tmp_path / "store/made").exists()


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("is_trimmed", [False, True])
def test_each_supervision_is_used_once_and_on_its_channel(tmp_path, clips, channels, is_trimmed):
    cuts = talk(tmp_path, channels)
    folder = write_shar(tmp_path / "shar", cuts.trim_to_supervisions(keep_all_channels=True) if is_trimmed else cuts)
    whole = soundfile.read(tmp_path / "talk.wav", dtype="float32", always_2d=True)[0]
    for clip, supervision in zip(clips(folder), cuts[0].supervisions, strict=True):
        span = slice(round(8000 * supervision.start), round(8000 * supervision.end))
        np.testing.assert_allclose(samples_of(clip), whole[span, supervision.channel], atol=1e-4)


def test_a_supervision_that_no_cut_holds_whole_is_a_fault(tmp_path, clips):
    folder = write_shar(tmp_path / "shar", talk(tmp_path).cut_into_windows(1.0))
    with pytest.raises(UserError, match=r"(?s)2 utterance.*'t0': only a part of it is in its cut"):
        clips(folder)
    assert [clip.id for clip in clips(folder, skip_bad=True)] == ["t1"]


def test_cuts_may_be_sorted_or_taken_out_and_one_shard_may_be_named(shar, clips, tmp_path):
    expected = {clip.id: samples_of(clip) for clip in clips(shar)}
    manifest = shar / "cuts.000000.jsonl.gz"
    dropped, *lines = gzip.decompress(manifest.read_bytes()).splitlines(keepends=True)
    manifest.write_bytes(b"".join(reversed(lines)))
    assert clips(manifest) == clips(shar / "recording.000000.tar") and len(clips(manifest)) == 2
    assert all(np.array_equal(samples_of(clip), expected[clip.id]) for clip in clips(shar))
    ((name, reason),) = own_data.survey(shar, tmp_path / "store").set_aside["train"]
    assert name == json.loads(dropped)["id"] and "has no transcript" in reason


def test_audio_that_only_ffmpeg_reads_is_copied_out(tmp_path, clips):
    (cut,) = tone_cuts(tmp_path / "audio", 1)
    folder = write_shar(tmp_path / "shar", [cut])
    samples = soundfile.read(tmp_path / "audio/u00.wav", dtype="int16")[0]
    with av.open(str(tmp_path / "u00.m4a"), "w") as container:
        stream = container.add_stream("alac", 16000, layout="mono", format="s16p")
        frame = av.AudioFrame.from_ndarray(samples[None], "s16p", "mono")
        frame.sample_rate = 16000
        container.mux([*stream.encode(frame), *stream.encode()])
    with tarfile.open(folder / "recording.000000.tar", "w") as tar:
        tar.add(tmp_path / "u00.m4a", "u00.original")
    (clip,) = clips(folder)
    np.testing.assert_array_equal(samples_of(clip), samples / 2**15)


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def second_recording(tar):
    with tarfile.open(tar) as archive:
        return archive.getmembers()[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tar: tar.unlink(), r"recording\.000000\.tar is missing"),
        (lambda tar: tar.with_name("cuts.000000.jsonl.gz").unlink(), r"cuts\.000000\.jsonl\.gz is missing"),
        (lambda tar: os.truncate(tar.with_name("cuts.000000.jsonl.gz"), 0), r"cuts\.000000\.jsonl\.gz is empty"),
        (lambda tar: [each.unlink() for each in tar.parent.glob("*.tar")], "is in a Shar shard, but none lies beside"),
        (lambda tar: os.truncate(tar, second_recording(tar).offset_data + 100), "is cut short"),
        (lambda tar: os.truncate(tar, second_recording(tar).offset), "is cut short"),
        (lambda tar: overwrite(tar, second_recording(tar).offset, b"x" * 512), "damaged"),
        (lambda tar: overwrite(tar, second_recording(tar).offset_data + 3000, bytes(3000)), "'u02': .*damaged"),
        (lambda tar: tar.write_bytes(gzip.compress(tar.read_bytes())), "unpack it if it is gzipped"),
        (lambda tar: tar.write_bytes(tar.with_name("recording.000001.tar").read_bytes()), "lacks the audio of the cut"),
    ],
)
def test_a_damaged_shard_is_named(shar, clips, change, message):
    change(shar / "recording.000000.tar")
    with pytest.raises(UserError, match=message):
        clips(shar)


def test_a_recording_over_the_limit_is_a_fault(shar, clips, monkeypatch):
    monkeypatch.setattr(shard_index, "MAX_MEMBER_BYTES", 100)
    with pytest.raises(UserError, match=r"recording\.000000\.tar is over the limit of"):
        clips(shar)


def test_a_shard_that_changes_later_is_refused_and_then_read_anew(shar, clips):
    before = clips(shar)
    tar = shar / "recording.000000.tar"
    overwrite(tar, second_recording(tar).offset_data + 3000, bytes(3000))
    with pytest.raises(UserError, match=r"recording\.000000\.tar has changed at byte"):
        list(map(samples_of, before))
    assert len(clips(shar, skip_bad=True)) == len(before) - 1


def test_lhotse_reads_the_manifest_that_is_written_of_shards(shar, clips, tmp_path):
    clip = clips(shar)[2]
    write_manifest(tmp_path / "cuts.jsonl.gz", [clip.cut()])
    with preferring_libsndfile():
        (cut,) = CutSet.from_file(tmp_path / "cuts.jsonl.gz")
        np.testing.assert_array_equal(cut.load_audio()[0], samples_of(clip))


@pytest.mark.parametrize(("fields", "shard_size"), [({}, 2), ({"features": "numpy"}, 2), ({"features": "numpy"}, None)])
def test_shards_without_audio_are_refused_if_their_cuts_have_lost_their_starts(tmp_path, clips, fields, shard_size):
    whole = talk(tmp_path)
    with preferring_libsndfile():
        whole = whole.resample(16000).compute_and_store_features(Fbank(), tmp_path / "f", storage_type=NumpyFilesWriter)
        for name, cuts in ("whole", whole), ("trimmed", whole.trim_to_supervisions()):
            (tmp_path / name).mkdir()
            cuts.to_shar(tmp_path / name, fields=fields, shard_size=shard_size, warn_unused_fields=False)
    assert [clip.start for clip in clips(tmp_path / "whole")] == [0.1, 0.3, 0.9]
    for path in tmp_path / "trimmed", min((tmp_path / "trimmed").glob("cuts*")):
        with pytest.raises(UserError, match="has set every cut's start to 0"):
            clips(path)


def test_numbered_cuts_that_have_their_starts_are_read(tmp_path, clips):
    talk(tmp_path).trim_to_supervisions().split_lazy(tmp_path / "split", 2, prefix="cuts", num_digits=6)
    assert [clip.start for clip in clips(tmp_path / "split")] == [0.1, 0.3, 0.9]


def test_a_cut_that_is_shortened_after_its_shard_was_written_keeps_its_audio(tmp_path, clips):
    folder = write_shar(tmp_path / "shar", talk(tmp_path))
    manifest = folder / "cuts.000000.jsonl.gz"
    (cut,) = CutSet.from_file(manifest)
    CutSet([cut.truncate(offset=0.8, keep_excessive_supervisions=False, preserve_id=True)]).to_file(manifest)
    (clip,) = clips(folder)
    np.testing.assert_allclose(samples_of(clip), soundfile.read(tmp_path / "talk.wav")[0][7200:13600], atol=1e-4)


def test_another_tar_archive_is_named_as_one(shar, clips):
    with pytest.raises(UserError, match=r"features\.000000\.tar is a tar archive"):
        clips((shar / "recording.000000.tar").rename(shar / "features.000000.tar"))
