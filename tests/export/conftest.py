import json
import subprocess
import sys

import numpy as np
import pytest
import yaml
from torch import nn

from asr.compose import compose
from asr.runs import RunFolder
from asr.text.units import Units, UnitSettings

# In a process of its own, since sherpa-onnx ends the process over a model that it dislikes.
DECODE = """
import json, sys, numpy
streams = []
for samples in numpy.load(sys.argv[1]).values():
    streams.append(recognizer.create_stream())
    streams[-1].accept_waveform(int(sys.argv[2]), samples)
for batch in [*([each] for each in streams[:-8]), streams[-8:]]:
    recognizer.decode_streams(batch)
# Its `text` lacks the spaces before punctuation.
print(json.dumps(["".join(stream.result.tokens).split() for stream in streams]))
"""
# The clips arrive side by side in blocks of 0.07 s, and start at different times. Then 1 s of zeros ends each.
STREAM = """
import json, sys, numpy
rate = int(sys.argv[2])
block = rate * 7 // 100
clips = [numpy.pad(clip, (0, rate)) for clip in numpy.load(sys.argv[1]).values()]
streams = [recognizer.create_stream() for _ in clips]
for now in range(0, max(map(len, clips)) + 5 * block, block):
    for number, (stream, clip) in enumerate(zip(streams, clips)):
        start = now - number % 5 * block
        if 0 <= start < len(clip):
            stream.accept_waveform(rate, clip[start : start + block])
    while ready := [stream for stream in streams if recognizer.is_ready(stream)]:
        recognizer.decode_streams(ready)
print(json.dumps(["".join(recognizer.tokens(stream)).split() for stream in streams]))
"""


@pytest.fixture
def sherpa(asr_command, tmp_path, capsys):
    """Exports, and transcribes with the code that the export prints. Offline, the last 8 clips are one batch."""

    def transcribe(run, clips, rate=16000, options=()):
        capsys.readouterr()
        status, code, err = asr_command("export", run, tmp_path / "l'export (é)", *options)
        assert status == 0, err
        np.savez(tmp_path / "clips.npz", *(clip.astype(np.float32) for clip in clips))
        code += STREAM if "OnlineRecognizer" in code else DECODE
        done = subprocess.run([sys.executable, "-c", code, tmp_path / "clips.npz", str(rate)], capture_output=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return transcribe


@pytest.fixture
def untrained(tmp_path):
    """A run's folder with random weights, which say varied things."""

    def make(*overrides, recipe="demo", text="a b c d e f", enlarged=()):
        settings, folder = compose(recipe, overrides), tmp_path / "run"
        units = Units.fit([text], UnitSettings(settings.units.kind))
        units.save(folder / "lang")
        (folder / "config.yaml").write_text(yaml.safe_dump(settings.values))
        classes = len(units), len(units) * getattr(settings.loss, "has_second_head", False)
        weights = settings.model.build(settings.features.num_mel_bins, *classes).state_dict()
        for name in sorted(weights.keys() & {"joint.output.weight", "to_joint.weight", "ctc_output.weight"}):
            nn.init.normal_(weights[name])
        for name, weight in weights.items():
            if name.endswith(enlarged):
                nn.init.normal_(weight, std=0.5)
        RunFolder(folder).write_final_model({"model": weights, "average": weights})
        return folder

    return make
