import io
import os
import wave
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import own_data
import pytest
import soundfile
from hypothesis import example, given
from hypothesis import strategies as st
from own_data import speak

from asr.audio.faults import AudioFault
from asr.audio.probe import probe_file
from asr.audio.recordings import open_file
from asr.audio.segments import read_audio
from asr.corpora import probe_store
from asr.data.utterance import Utterance
from asr.errors import UserError

KINDS = {
    "a.wav": (8000, {"subtype": "PCM_U8"}),
    "b.wav": (44100, {"subtype": "PCM_24"}),
    "c.WAV": (22051, {"subtype": "FLOAT", "format": "WAV"}),
    "d.flac": (48000, {}),
    "e.ogg": (22050, {}),
    "f.opus": (24000, {"format": "OGG", "subtype": "OPUS"}),
    "g.mp3": (32000, {}),
    "h.sph": (16000, {"format": "NIST"}),
    "i.sph": (8000, {"format": "NIST", "subtype": "ULAW"}),
    "j.aiff": (11025, {}),
}


def read_all(folder, **settings):
    for path in list(folder.iterdir()):
        path.with_suffix(".txt").write_text("one")
    clips = own_data.clips(folder, folder.parent / "store", **settings)
    return [
        read_audio(Utterance(c.id, "", "", c.probe.path, c.start, c.duration, c.channel), 16000).numpy() for c in clips
    ]


def pitch(audio):
    return np.abs(np.fft.rfft(audio)).argmax() * 16000 / len(audio)


def test_every_format_rate_and_depth_in_one_corpus(tmp_path):
    for name, (rate, options) in KINDS.items():
        speak(tmp_path / "data" / name, "two", rate, 1.0, **options)
    found = read_all(tmp_path / "data")
    assert [(len(audio), pitch(audio)) for audio in found] == [(16000, 900)] * len(KINDS)
    assert [audio.std() for audio in found] == pytest.approx([0.3 / 2**0.5] * len(KINDS), rel=0.1)


def test_speech_on_one_channel_is_found(tmp_path):
    tone, _ = soundfile.read(speak(tmp_path / "tone.wav", "two"))
    other, _ = soundfile.read(speak(tmp_path / "other.wav", "go"))
    (tmp_path / "data").mkdir()
    for name, channels in {
        "a": (0.01 * other, tone),
        "b": (tone, 1.5 * other),
        "c": (0 * tone, 0 * tone, tone),
    }.items():
        soundfile.write(tmp_path / f"data/{name}.wav", np.stack(channels, 1), 16000)
    assert [pitch(audio) for audio in read_all(tmp_path / "data")] == [900] * 3
    assert [pitch(audio) for audio in read_all(tmp_path / "data", channel=1)][:2] == [900, 2000]
    with pytest.raises(UserError, match=r"a\.wav has no channel 2"):
        read_all(tmp_path / "data", channel=2)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
@pytest.mark.parametrize("loud_first", [False, True])
def test_an_mp3_whose_length_is_only_guessed(tmp_path, capfd, rate, loud_first):
    parts = [np.zeros(2 * rate), np.random.default_rng(0).normal(0, 0.2, rate)][:: -1 if loud_first else 1]
    (tmp_path / "data").mkdir()
    soundfile.write(path := tmp_path / "data/a.mp3", np.concatenate(parts), rate, bitrate_mode="VARIABLE")
    whole = path.read_bytes()
    path.write_bytes(whole[whole.index(whole[:2], whole.index(b"Xing") + 150) :])
    assert abs(soundfile.info(path).duration - 3) > 0.5
    (audio,) = read_all(tmp_path / "data")
    assert 3 <= len(audio) / 16000 < 3.25  # with the encoder's padding, which only the lost header knew of
    assert (audio[:16000] if loud_first else audio[-16000:]).std() > 0.1 and not capfd.readouterr().err


def test_a_segment_of_an_mp3_has_the_samples_of_the_whole_file(tmp_path):
    whole, _ = soundfile.read(path := speak(tmp_path / "a.mp3", word_seconds=3, compression_level=0.9))
    for first in 800, 21000, 24554, 31662:
        segment = read_audio(Utterance("u", "", "", str(path), first / 16000, 0.25), 16000)
        np.testing.assert_allclose(segment, whole[first : first + 4000], atol=1e-5)


def shortened(samples, mu_law=False):
    """SPHERE with a shorten stream (Robinson, 1994) of one block, in which each sample is coded as it is."""

    def rice(value, bits):
        return "0" * (value >> bits) + "1" + (f"{value % 2**bits:0{bits}b}" if bits else "")

    def long(value):
        return rice(value.bit_length(), 2) + rice(value, value.bit_length())

    bits = "".join(map(long, (8 if mu_law else 5, 1, len(samples), 0, 0, 0))) + rice(0, 2) + rice(12, 3)
    bits += "".join(rice(2 * x if x >= 0 else -2 * x - 1, 13) for x in samples) + rice(4, 2)
    bits += "0" * (-len(bits) % 32)
    width, coding = (1, "-s27 ulaw") if mu_law else (2, "-s26 pcm")
    header = (
        f"NIST_1A\n   1024\nchannel_count -i 1\nsample_count -i {len(samples)}\nsample_rate -i 16000\n"
        f"sample_n_bytes -i {width}\nsample_byte_format -s2 01\n"
        f"sample_coding {coding},embedded-shorten-v2.00\nend_head\n"
    )
    return header.encode().ljust(1024) + b"ajkg\2" + int(bits, 2).to_bytes(len(bits) // 8)


def test_sphere_compressed_with_shorten(tmp_path):
    samples, _ = soundfile.read(speak(tmp_path / "plain.wav"), dtype="int16")
    (tmp_path / "data").mkdir()
    (path := tmp_path / "data/a.sph").write_bytes(shortened(samples.tolist()))
    assert np.array_equal(read_all(tmp_path / "data")[0] * 2**15, samples)
    # Stored runs know their data by the checksum of the copy, which has always been a plain WAV file.
    with wave.open(plain := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    assert next(tmp_path.glob("store/decoded/*")).read_bytes() == plain.getvalue()
    whole = path.read_bytes()
    for cut in whole[:3000], whole[:-20], whole.replace(b"count -i 4800", b"count -i 4801"):
        path.write_bytes(cut)
        with pytest.raises(UserError, match=r"a\.sph: compressed SPHERE that cannot be decoded"):
            read_all(tmp_path / "data")


def test_mu_law_sphere_compressed_with_shorten(tmp_path):
    (tmp_path / "data").mkdir()
    (path := tmp_path / "data/a.sph").write_bytes(shortened(range(-128, 128), mu_law=True))
    levels, _ = soundfile.read(io.BytesIO(bytes(range(256))), format="RAW", subtype="ULAW", samplerate=1, channels=1)
    assert np.array_equal(read_all(tmp_path / "data")[0], np.sort(levels))
    path.write_bytes(path.read_bytes()[:1200])
    with pytest.raises(UserError, match=r"a\.sph: compressed SPHERE that cannot be decoded"):
        read_all(tmp_path / "data")


def test_bad_audio_is_listed_at_once_or_skipped_and_counted(tmp_path, capfd):
    data = tmp_path / "data"
    for name, (rate, options) in KINDS.items():
        whole = speak(data / name, "one two go", rate, 1.5, **options).read_bytes()
        (data / name).write_bytes(whole[: len(whole) * 3 // 4])
    (data / "empty.wav").touch()
    (data / "words.wav").write_text("not audio")
    soundfile.write(data / "none.wav", np.zeros(0), 16000)
    soundfile.write(data / "nan.wav", np.full(800, np.nan), 16000, "FLOAT")
    bad = [*sorted(path.name for path in data.iterdir()), "missing.wav"]
    speak(data / "good.wav")
    (path := data / "m.csv").write_text("path,text\n" + "".join(f"{name},one\n" for name in [*bad, "good.wav"]))
    with pytest.raises(UserError, match=r"15 utterance.*corpus\.skip_bad=true") as error:
        own_data.survey(path, tmp_path / "store")
    assert [name for name in bad if name not in str(error.value)] == [] and not capfd.readouterr().err
    found = own_data.survey(path, tmp_path / "store", skip_bad=True)
    assert [clip.id for clip in found.sets["train"]] == ["good"] and len(found.set_aside["train"]) == len(bad)


def test_a_damaged_mp3_in_a_corpus_is_a_fault_without_noise_on_standard_error(tmp_path, capfd):
    path = speak(tmp_path / "a.mp3", word_seconds=2)
    whole = path.read_bytes()
    middle = len(whole) // 2
    path.write_bytes(whole[:middle] + bytes(300) + whole[middle + 300 :])
    (fault,) = probe_store.probe_all(tmp_path / "store", tmp_path, [probe_store.Audio(str(path))]).values()
    os.write(2, b"heard")
    assert "damaged" in str(fault) and capfd.readouterr().err == "heard"


def test_a_file_is_opened_again_only_when_it_has_changed(tmp_path, monkeypatch):
    rows, opened, probe = own_data.write_folder(tmp_path / "data", speakers=1), [], probe_store.probe_file
    monkeypatch.setattr(probe_store, "probe_file", lambda path, copy: opened.append(path) or probe(path, copy))
    own_data.survey(tmp_path / "data", tmp_path / "store")
    speak(rows[0][1], "go")
    assert own_data.clips(tmp_path / "data", tmp_path / "store")[0].duration == 0.3
    assert opened == [str(row[1]) for row in (*rows, rows[0])]


def test_joined_mp3_files_and_gsm_are_read_whole(tmp_path):
    parts = [speak(tmp_path / f"{word}.mp3", word, word_seconds=2).read_bytes() for word in ("one", "two")]
    speak(tmp_path / "data/b.wav", "two", 8000, 2, subtype="GSM610")
    (tmp_path / "data/a.mp3").write_bytes(b"".join(parts))
    joined, gsm = read_all(tmp_path / "data")
    assert 4 <= len(joined) / 16000 < 4.5 and [pitch(joined[8000:24000]), pitch(joined[-24000:-8000])] == [400, 900]
    assert pitch(gsm[:16000]) == 900 and soundfile.SoundFile(next(tmp_path.glob("store/decoded/*"))).seekable()


@pytest.mark.parametrize(
    ("name", "spoil", "fault"),
    [
        ("a.flac", lambda one, _: one[:9000] + bytes(200) + one[9200:], "damaged"),
        ("a.wav", lambda one, two: one + two[:24] + b"\x40\x1f" + two[26:], "several WAV files of different formats"),
    ],
)
def test_audio_that_would_be_read_in_part_is_a_fault(tmp_path, name, spoil, fault):
    path = tmp_path / name
    path.write_bytes(spoil(*(speak(path, word, word_seconds=2).read_bytes() for word in ("one", "two"))))
    with pytest.raises(AudioFault, match=fault):
        probe_file(str(path), tmp_path / "copy")
    with pytest.raises(AudioFault, match="no header"):
        probe_file(str(path.rename(tmp_path / "a.raw")), tmp_path / "copy")


def test_chained_ogg_is_read_whole(tmp_path):
    parts = [speak(tmp_path / "a.ogg", word, word_seconds=2).read_bytes() for word in ("one", "two")]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.ogg").write_bytes(b"".join(parts))
    (audio,) = read_all(tmp_path / "data")
    assert 4 <= len(audio) / 16000 < 4.1 and [pitch(audio[8000:24000]), pitch(audio[-24000:-8000])] == [400, 900]


def encode(path, codec, samples, sample_rate, **options):
    """Write int16 or int32 samples of shape (samples, 2) with FFmpeg."""
    path.parent.mkdir(exist_ok=True)
    sample_format = f"s{8 * samples.itemsize}"
    with av.open(f"file:{path}", "w", options=options) as container:
        stream = container.add_stream(codec, rate=sample_rate, layout="stereo")
        stream.bit_rate = 64000
        if codec == "alac":
            stream.format = f"{sample_format}p"
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format=sample_format, layout="stereo")
        frame.sample_rate = sample_rate
        frame.pts = 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def tone_on_the_right(sample_rate):
    tone = 0.3 * np.sin(2 * np.pi * 900 * np.arange(2 * sample_rate) / sample_rate)
    return (np.stack([0 * tone, tone], 1) * 2**15).astype(np.int16)


@pytest.mark.parametrize(
    ("name", "codec", "sample_rate"),
    [
        ("10:30 é.m4a", "aac", 44100),
        ("a.mp4", "aac", 16000),
        ("a.aac", "aac", 22050),
        ("a.webm", "libopus", 48000),
        ("a.wma", "wmav2", 16000),
    ],
)
def test_formats_that_only_ffmpeg_decodes(tmp_path, capfd, name, codec, sample_rate):
    path = encode(tmp_path / "data" / name, codec, tone_on_the_right(sample_rate), sample_rate)
    (audio,) = read_all(tmp_path / "data")
    assert len(audio) / 16000 == pytest.approx(2, abs=0.1) and pitch(audio[8000:24000]) == 900
    assert audio[8000:24000].std() == pytest.approx(0.3 / 2**0.5, rel=0.1)
    with open_file(path) as recording:
        assert (recording.sample_rate, recording.main_channel) == (sample_rate, 1)
        assert sum(map(len, recording.channel(None))) / sample_rate == pytest.approx(2, abs=0.1)
    assert not capfd.readouterr().err


def test_lossless_m4a_keeps_all_24_bits(tmp_path):
    samples = np.random.default_rng(0).integers(-(2**23), 2**23, (5000, 2), np.int32) << 8
    probe = probe_file(str(encode(tmp_path / "a.m4a", "alac", samples, 16000)), tmp_path / "copy")
    assert np.array_equal(soundfile.read(probe.path, dtype="int32")[0], samples)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.m4a", "aac", {}), ("a.m4a", "aac", {"movflags": "faststart"}), ("a.webm", "libopus", {})],
)
def test_a_cut_file_that_ffmpeg_decodes_is_a_fault(tmp_path, name, codec, options):
    path = encode(tmp_path / name, codec, tone_on_the_right(48000), 48000, **options)
    os.truncate(path, path.stat().st_size * 3 // 4)
    with pytest.raises(AudioFault, match="cut short"):
        probe_file(str(path), tmp_path / "copy")
    assert [each.name for each in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("subtype", ["GSM610", "IMA_ADPCM"])
def test_compressed_wav_that_is_cut_inside_its_last_block_is_a_fault(tmp_path, subtype):
    path = speak(tmp_path / "a.wav", rate=8000, subtype=subtype)
    os.truncate(path, path.stat().st_size - 20)
    with pytest.raises(AudioFault, match="cut short"):
        probe_file(str(path), tmp_path / "copy")


@pytest.mark.parametrize("sample_rate", [8000, 16000, 22050, 44100])
def test_a_stereo_mp3_is_checked_without_noise_on_standard_error(tmp_path, capfd, sample_rate):
    noise = np.random.default_rng(0).normal(0, 0.1, 7 * sample_rate)
    soundfile.write(path := tmp_path / "a.mp3", np.stack([0 * noise, noise], 1), sample_rate)
    assert probe_file(str(path), tmp_path / "copy") == (str(path), 2, sample_rate, len(noise), 1, None)
    assert not capfd.readouterr().err


def test_a_playlist_does_not_lead_to_other_files(tmp_path):
    speak(tmp_path / "a.wav")
    (tmp_path / "list.m4a").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(AudioFault, match="not readable as audio"):
        probe_file(str(tmp_path / "list.m4a"), tmp_path / "copy")


@pytest.mark.parametrize("kind", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "AU", "CAF", "NIST", "FLAC"])
@given(lost=st.integers(2, 7000) | st.sampled_from([9600 - 4096, 9600 - 8192]))
@example(lost=5504)  # a CAF file then ends with a whole packet of FFmpeg's
def test_a_cut_lossless_file_is_a_fault_unless_a_wav_lacks_only_a_little(tmp_path, kind, lost):
    path = speak(tmp_path / "a", format=kind)
    assert probe_file(str(path), tmp_path / "copy") == (str(path), 1, 16000, 4800, 0, None)
    os.truncate(path, max(1100, path.stat().st_size - lost))
    if kind in ("WAV", "WAVEX", "RF64") and lost <= 9600 / 5:
        assert probe_file(str(path), tmp_path / "copy") == (str(path), 1, 16000, (9600 - lost) // 2, 0, 4800)
        return
    with pytest.raises(AudioFault, match="cut short"):
        probe_file(str(path), tmp_path / "copy")


@pytest.mark.parametrize("placeholder", [0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_wav_file_that_was_written_to_a_pipe_is_whole(tmp_path, placeholder):
    whole = (path := speak(tmp_path / "a.wav")).read_bytes()
    size = placeholder.to_bytes(4, "little")
    path.write_bytes(whole[:4] + size + whole[8:40] + size + whole[44:])
    assert probe_file(str(path), tmp_path / "copy").samples == 4800


def test_an_mp3_is_copied_only_if_libsndfile_would_misread_it(tmp_path, capfd):
    whole = (path := speak(tmp_path / "a.mp3", word_seconds=2)).read_bytes()
    for tail, is_copied in (b"", False), (b"TAG" + bytes(125), False), (b"x" * 2000, True), (whole, True):
        path.write_bytes(whole + tail)
        probe = probe_file(str(path), tmp_path / "copy")
        assert (probe.path != str(path)) == is_copied and probe.samples >= 32000
    assert not capfd.readouterr().err


@pytest.mark.parametrize(("sample_rate", "frame_samples"), [(8000, 576), (22050, 576), (44100, 1152)])
def test_joined_mp3_files_keep_the_timing_that_stored_runs_rely_on(tmp_path, sample_rate, frame_samples):
    alone, _ = soundfile.read(path := speak(tmp_path / "a.mp3", rate=sample_rate, word_seconds=1), dtype="int16")
    path.write_bytes(2 * path.read_bytes())
    copy, _ = soundfile.read(probe_file(str(path), tmp_path / "copy").path, dtype="int16")
    start = frame_samples + 1105  # the header's own frame, and the delay of LAME and the decoder
    np.testing.assert_allclose(copy[start : start + len(alone)], alone, atol=1)


def test_joined_mp3_files_of_two_sample_rates_are_read_whole(tmp_path):
    first = speak(tmp_path / "a.mp3", "one", 16000, 2).read_bytes()
    second = speak(tmp_path / "b.mp3", "two", 44100, 2).read_bytes()
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.mp3").write_bytes(first + second)
    (audio,) = read_all(tmp_path / "data")
    assert 4 <= len(audio) / 16000 < 4.5 and [pitch(audio[8000:24000]), pitch(audio[-24000:-8000])] == [400, 900]


def test_padding_before_an_mp3_does_not_hide_its_length(tmp_path):
    path = encode(tmp_path / "a.mp3", "libmp3lame", tone_on_the_right(16000), 16000)
    path.write_bytes(bytes(100) + path.read_bytes())
    assert probe_file(str(path), tmp_path / "copy") == (str(path), 2, 16000, 32000, 1, None)


def test_mp3_inside_wav(tmp_path):
    encode(tmp_path / "data/a.wav", "libmp3lame", tone_on_the_right(16000), 16000)
    (audio,) = read_all(tmp_path / "data")
    assert 2 <= len(audio) / 16000 < 2.2 and pitch(audio[8000:24000]) == 900


def test_opening_files_in_threads_leaves_standard_error_alone(tmp_path, capfd):
    path = speak(tmp_path / "a.flac", word_seconds=40)

    def open_and_write(_):
        with open_file(path):
            os.write(2, b".")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(open_and_write, range(12)))
    os.write(2, b"!")
    assert capfd.readouterr().err == "." * 12 + "!"
