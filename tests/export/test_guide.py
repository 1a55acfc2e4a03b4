import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
from parakeet_support import make_parakeet
from scipy.signal import resample_poly
from support import ROOT
from tone_support import LEARN, TRANSDUCER, tone_sentences, tones

pytestmark = pytest.mark.slow
FROM_PARAKEET, FROM_SCRATCH = (ROOT / "docs/guide.md").read_text().split("## Train from scratch")


def write_recordings(count):
    for number, (words, samples) in enumerate(tone_sentences(count)):  # as from a telephone
        place = Path("recordings", ["ada", "ben", *"cdefghij"][number % 10], f"{number // 10:03}")
        place.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(f"{place}.{'mp3' if number % 10 == 1 else 'wav'}", resample_poly(samples, 1, 2), 8000)
        place.with_suffix(".txt").write_text(" ".join(words).title())
    soundfile.write("meeting.flac", tones(["GO", "TWO", "ONE", "GO"], [2, 0.1, 5, 0.1, 1])[0], 16000)


def follow(text, overrides, asr_command, capsys):
    """Run the code of a part of the guide, with these overrides for `asr run`. Return what each command printed."""
    printed = []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if "sherpa_onnx" in code:  # which may end its process
            printed.append(
                subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout.decode()
            )
        elif language == "python":
            exec(code, {})
            printed.append(capsys.readouterr().out)
        for program, *arguments in map(shlex.split, code.splitlines() if language == "sh" else []):
            if program == "asr":
                status, out, err = asr_command(*arguments, *overrides * (arguments[0] == "run"))
                assert status == 0, err
            printed.append(out if program == "asr" else subprocess.check_output([program, *arguments], text=True))
    return printed


def test_the_guide_leads_from_parakeet_to_sherpa_onnx(asr_command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_recordings(20)
    make_parakeet(Path("nvidia/parakeet-tdt-0.6b-v3"), layers=1, blank_bias=0)  # a folder wins over a name on the Hub
    short = ["train.max_steps=2", "train.validate_epochs=100", "decode=greedy"]
    imported, scores, text, rates, loading, deployed = follow(FROM_PARAKEET, short, asr_command, capsys)
    assert "cc-by-4.0" in imported and re.search(r"recordings +20 ", scores) and text.startswith("meeting ")
    assert "custom/rnnt test: WER" in rates and "nemo_transducer" in loading
    assert deployed.strip()


def test_the_guide_leads_from_recordings_to_sherpa_onnx(asr_command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_recordings(160)
    printed = follow(FROM_SCRATCH, LEARN + TRANSDUCER, asr_command, capsys)
    _, report, rates, text, _, timed, _, deployed = printed
    assert re.search(r"utterances in +128 +16 +16", report) and "custom/rnnt test: WER" in rates
    assert text == "meeting go two one go\n" and timed.split()[2::4] == text.split()[1:]
    assert re.findall("^[a-z ]+$", Path("subtitles/meeting.srt").read_text(), re.MULTILINE) == ["go two", "one go"]
    assert deployed.split() == Path("recordings/ada/001.txt").read_text().lower().split()
