"""The cuts that lhotse's users make give each utterance the audio that lhotse itself loads for it."""

import json
from pathlib import Path

import numpy as np
import own_data
import pytest
import soundfile
from asr.local.custom import Custom
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse import CutSet, MonoCut, Recording, RecordingSet, SupervisionSegment, SupervisionSet

from asr.errors import UserError

RATE = 8000
SPANS = {"talk-0": (0.0, 0.5), "talk-1": (0.4, 0.4), "talk-2": (0.9, 0.6)}  # the first two overlap


def noise(path, seconds, channels=1):
    samples = np.random.default_rng(list(path.name.encode())).uniform(-0.3, 0.3, (round(seconds * RATE), channels))
    soundfile.write(path, samples, RATE)
    return Recording.from_file(path)


def talk_of(recording, channel=0):
    supervisions = [
        SupervisionSegment(name, recording.id, start, duration, channel, text="go " * (number + 1))
        for number, (name, (start, duration)) in enumerate(SPANS.items())
    ]
    return CutSet.from_manifests(RecordingSet([recording]), SupervisionSet(supervisions)).to_eager()[0]


@pytest.fixture
def talk(tmp_path):
    return talk_of(noise(tmp_path / "talk.wav", 2))


@pytest.fixture
def hum(tmp_path):
    return noise(tmp_path / "hum.wav", 3).to_cut()


@pytest.fixture
def survey(tmp_path):
    def run(cuts, **settings):
        CutSet.from_cuts(cuts).to_file(tmp_path / "cuts.jsonl")
        return own_data.survey(tmp_path / "cuts.jsonl", tmp_path / "store", **settings)

    return run


def samples_of(clip):
    first, count = (round(seconds * clip.probe.sample_rate) for seconds in (clip.start, clip.duration))
    return soundfile.read(clip.probe.path, count, first, dtype="float32", always_2d=True)[0][:, clip.channel]


def assert_as_lhotse_loads(clips, cuts):
    """Each supervision of `cuts` is one of the clips, in order, to the precision of 16 bits."""
    spans = [(cut, supervision) for cut in cuts for supervision in cut.supervisions]
    assert [clip.text for clip in clips] == [supervision.text.strip() for _, supervision in spans]
    for clip, (cut, supervision) in zip(clips, spans, strict=True):
        first = round(supervision.start * cut.sampling_rate)
        expected = cut.load_audio()[0, first : first + round(supervision.duration * cut.sampling_rate)]
        np.testing.assert_allclose(samples_of(clip), expected, atol=2**-15)


def alone(cut):
    return list(cut.trim_to_supervisions(keep_overlapping=False))


def test_overlapping_supervisions_are_used_once(talk, survey):
    cuts = list(talk.trim_to_supervisions())
    assert sum(len(cut.supervisions) for cut in cuts) == 5
    found = survey(cuts)
    assert_as_lhotse_loads(found.sets["train"], [talk])
    assert "2 supervisions are in several cuts" in found.warnings[0]


@settings(max_examples=8)
@given(st.integers(15, 120), st.floats(0.4, 1))
def test_any_windows_give_the_whole_supervisions(talk, survey, hundredths, hop_share):
    windows = list(talk.cut_into_windows(hundredths / 100, round(hundredths * hop_share) / 100))
    found = survey(windows)
    assert_as_lhotse_loads(sorted(found.sets["train"], key=lambda clip: clip.id), [talk])
    assert len(found.set_aside["train"]) == len([window for window in windows if not window.supervisions])


def test_each_channel_of_to_mono_is_an_utterance(tmp_path, survey):
    cuts = talk_of(noise(tmp_path / "room.wav", 2, channels=2), [0, 1]).to_mono()
    clips = survey(cuts).sets["train"]
    assert_as_lhotse_loads(clips, cuts)
    assert [clip.id for clip in clips] == [*SPANS, *(f"{name}-copy2" for name in SPANS)]
    faster = alone(cuts[1].perturb_speed(1.25))
    assert_as_lhotse_loads(survey(faster).sets["train"], faster)


@pytest.mark.parametrize("supervised", [0, [0, 1]])
def test_a_cut_of_one_channel_decides_where_its_supervision_does_not(tmp_path, survey, supervised):
    recording = noise(tmp_path / "call.wav", 1, channels=2)
    supervision = SupervisionSegment("u", recording.id, 0.1, 0.3, supervised, text="go")
    cut = MonoCut("c", 0.2, 0.5, 1, [supervision], recording=recording)
    assert_as_lhotse_loads(survey([cut]).sets["train"], [cut])
    assert survey([cut], audio_rules=1).sets["train"][0].channel == 0  # as a run of the first release began


def test_padding_and_appending_need_no_copy(talk, survey):
    first, second, third = alone(talk)
    cuts = [first.pad(1.0, direction="both"), second.append(third).pad(2.0, direction="left")]
    clips = survey(cuts).sets["train"]
    assert_as_lhotse_loads(clips, cuts)
    assert {Path(clip.probe.path).name for clip in clips} == {"talk.wav"}


CHANGES = {
    "faster": lambda cut, hum: cut.perturb_speed(1.25),
    "slower, resampled": lambda cut, hum: cut.perturb_speed(0.8).resample(16000),
    "louder than full scale": lambda cut, hum: cut.perturb_volume(5),
    "reverberant": lambda cut, hum: cut.reverb_rir(hum.recording, early_only=True),
    "noisy": lambda cut, hum: cut.mix(hum, snr=10),
    "noisy from the middle": lambda cut, hum: cut.pad(1.0, direction="left").mix(hum, offset_other_by=0.8, snr=0),
    "under noise": lambda cut, hum: hum.mix(cut, offset_other_by=0.25, snr=-20),
    "noisy, then faster": lambda cut, hum: cut.mix(hum, snr=10).perturb_speed(1.25),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_audio_is_what_lhotse_loads(talk, hum, survey, change):
    cuts = [CHANGES[change](cut, hum) for cut in alone(talk)]
    assert_as_lhotse_loads(survey(cuts).sets["train"], cuts)


def test_two_speakers_in_one_mix(talk, survey):
    first, _, third = alone(talk)
    mix = first.mix(third, offset_other_by=0.3)
    assert_as_lhotse_loads(survey([mix]).sets["train"], [mix])
    assert_as_lhotse_loads(survey(mix.trim_to_supervisions()).sets["train"], [mix])


def test_windows_of_perturbed_audio_share_their_supervisions(talk, survey):
    clips = survey(window.perturb_speed(1.25) for window in talk.cut_into_windows(0.45)).sets["train"]
    assert_as_lhotse_loads(clips, alone(talk.perturb_speed(1.25)))


def test_a_supervision_that_a_mix_cuts_off_is_named(talk, hum, survey):
    with pytest.raises(UserError, match=r"'talk-2': only a part of it is in its mixed cut.*cuts\.jsonl:1"):
        survey(talk.mix(hum, snr=10).cut_into_windows(1.0))


def test_one_id_for_two_texts_is_still_refused(talk, survey):
    first, second, _ = alone(talk)
    second.supervisions[0].id = "talk-0"
    with pytest.raises(UserError, match=r"cuts\.jsonl:2: the id 'talk-0' is already at"):
        survey([first, second])


def test_copies_stay_in_the_set_of_their_original(tmp_path, talk, hum):
    clean = CutSet.from_cuts(alone(talk))
    clean.to_file(tmp_path / "clean.jsonl")
    CutSet.from_cuts([*clean.perturb_speed(1.25), *(cut.mix(hum) for cut in clean)]).to_file(tmp_path / "more.jsonl")
    sets = Custom(train=f"{tmp_path}/clean.jsonl+{tmp_path}/more.jsonl").survey(tmp_path / "store").sets
    expected = [[name, f"{name}-copy2", f"{name}_sp1.25"] for name in SPANS]
    assert sorted(sorted(clip.id for clip in clips) for clips in sets.values()) == expected


def test_rendered_audio_follows_its_inputs(tmp_path, talk, hum, survey):
    cuts = [alone(talk)[0].perturb_volume(5).mix(hum)]
    path = Path(survey(cuts).sets["train"][0].probe.path)
    content, time = path.read_bytes(), path.stat().st_mtime_ns
    survey(cuts)
    assert path.stat().st_mtime_ns == time
    path.write_bytes(content[:-8] + bytes(8))
    survey(cuts)
    assert path.read_bytes() == content and b"PEAK" not in content  # that chunk would hold the time of day
    soundfile.write(tmp_path / "hum.wav", np.full(3 * RATE, 0.1), RATE)
    assert_as_lhotse_loads(survey(cuts).sets["train"], cuts)
    (tmp_path / "hum.wav").unlink()
    with pytest.raises(UserError, match=r"'talk-0_vp5': .*hum\.wav is missing"):
        survey(cuts)


def test_a_command_deep_in_a_cut_needs_permission(tmp_path, talk, hum, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cut = alone(talk)[0].reverb_rir(hum.recording, early_only=True)
    record = cut.to_dict()
    source = record["recording"]["transforms"][0]["kwargs"]["rir"]["sources"][0]

    def read(kind, **settings):
        source.update(type=kind, source="touch ran; cat hum.wav")
        Path("cuts.jsonl").write_text(json.dumps(record))
        return own_data.clips("cuts.jsonl", tmp_path / "store", **settings)

    for kind, message in ("command", r"corpus\.allow_commands=true"), ("url", "a source of type 'url'"):
        with pytest.raises(UserError, match=message):
            read(kind)
    assert not Path("ran").exists()
    assert_as_lhotse_loads(read("command", allow_commands=True), [cut])


def test_a_mix_that_is_too_long_is_refused_before_it_is_computed(talk, hum, survey):
    with pytest.raises(UserError, match="over the limit of 3600 s"):
        survey([alone(talk)[0].mix(hum).pad(10**7)])


def test_audio_that_several_processes_compute_is_as_lhotse_loads_it(survey, talk, monkeypatch):
    monkeypatch.setattr("asr.processes._MIN_SLOW_ITEMS", 2)
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    quieter = talk.perturb_volume(0.5)
    assert_as_lhotse_loads(survey([quieter]).sets["train"], [quieter])
