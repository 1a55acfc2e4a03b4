"""The folders of `augment.noise` and `augment.reverb`, as users have them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from simulated_gpu import call_on_simulated_gpu, simulating
from support import tone_chain_recipe, tone_recipe, write_tone_corpus
from training.test_simulated_steps import copies_of_the_micro_batch, second_step
from training.trainers import tone_trainer

from asr.compose import compose
from asr.errors import UserError
from asr.features.store import HALF_FRAMES
from asr.ops import use_kernels
from asr.stages import sounds
from asr.stages.context import Context
from asr.training import checkpoints
from asr.training.trainer import Trainer


def context_of(folder, *overrides):
    _, recipe, *common = tone_recipe(folder, "device=cpu", *overrides)
    return Context.of(compose(recipe, common))


def hum(hertz, rate):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)


def write_sounds(folder):
    """Write noise and impulse responses, and return the overrides that name them."""
    draw = np.random.default_rng(0)
    for name, envelope in ("noise", np.ones(9000)), ("reverb", np.exp(-np.arange(2000) / 300)):
        (folder / name).mkdir(parents=True)
        for number in range(3):
            soundfile.write(folder / name / f"{number}.wav", envelope * draw.normal(0, 0.1, len(envelope)), 16000)
    return [f"augment.{name}={folder / name}" for name in ("noise", "reverb")]


def test_a_folder_may_hold_anything_and_bad_files_are_named(tmp_path):
    noise = tmp_path / "noise"
    (noise / "a/b").mkdir(parents=True)
    soundfile.write(noise / "a/b/right.FLAC", np.stack([np.zeros(44100), hum(500, 44100)], 1), 44100, format="FLAC")
    soundfile.write(noise / "phone.wav", hum(2000, 8000), 8000, "ULAW")
    soundfile.write(noise / "zeros.wav", np.zeros(800), 16000)
    for name in "README", "a/LICENSE.txt", "._phone.wav", "text.wav":
        (noise / name).write_text("no audio")
    context = context_of(tmp_path, f"augment.noise={noise}")
    sounds.run(context)
    listed = context.folder.listing("unusable_noise").read_text().splitlines()
    assert [Path(line.split(" (")[0]).name for line in listed] == ["text.wav", "zeros.wav"]
    assert "not readable as audio" in listed[0] and "is silent" in listed[1]
    bank = sounds.load(context).noise
    peaks = [int(torch.fft.rfft(bank.clip(index).float()).abs().argmax()) for index in range(len(bank))]
    assert sorted(peaks) == [500, 2000] and bank.samples == 32000

    # Neither a file's name nor an unusable file is part of what a run is trained on.
    (noise / "text.wav").unlink()
    (noise / "phone.wav").rename(noise / "a/first.wav")
    tidied = context_of(tmp_path, f"augment.noise={noise}")
    sounds.run(tidied)
    assert sounds.contents(tidied) == sounds.contents(context)
    assert torch.equal(sounds.load(tidied).noise.stretch(0, 32000), bank.stretch(0, 32000))


def test_a_folder_without_usable_audio_is_refused(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "steady").mkdir()
    soundfile.write(tmp_path / "steady/hum.wav", np.tile(hum(100, 8000), 3), 8000)
    reasons = {"missing": "does not exist", "steady/hum.wav": "is a file", "empty": "no audio", "steady": "hum.wav"}
    for name, reason in reasons.items():
        with pytest.raises(UserError, match=f"augment.reverb.*{reason}"):
            sounds.run(context_of(tmp_path, f"augment.reverb={tmp_path / name}"))


def test_a_folder_of_noise_is_refused_as_rooms_though_one_clip_fades(tmp_path):
    write_sounds(tmp_path)
    shutil.copy(tmp_path / "reverb/0.wav", tmp_path / "noise/bark.wav")
    with pytest.raises(UserError, match=r"3 of its 4 recordings are unusable.* belongs in augment\.noise"):
        sounds.run(context_of(tmp_path, f"augment.reverb={tmp_path / 'noise'}"))


def test_a_damaged_clip_is_noticed_and_made_again(tmp_path):
    overrides = write_sounds(tmp_path)[:1]
    context = context_of(tmp_path, *overrides)
    sounds.run(context)
    bank = sounds.load(context).noise
    whole = bank.stretch(0, bank.samples)
    (stored,) = (tmp_path / "cache").rglob(HALF_FRAMES)
    stored.write_bytes(stored.read_bytes()[::-1])
    with pytest.raises(UserError, match=r"is damaged\. Run with --stage features"):
        bank.clip(0)
    sounds.run(context_of(tmp_path, *overrides))
    assert torch.equal(bank.stretch(0, bank.samples), whole)


@pytest.mark.slow
def test_a_run_resumes_bit_for_bit_with_moved_folders_and_refuses_other_recordings(asr_command, tmp_path, monkeypatch):
    write_tone_corpus(tmp_path / "corpus")
    monkeypatch.chdir(tmp_path)

    def run(*overrides):
        words = tone_chain_recipe(tmp_path, *overrides, "train.checkpoint_steps=2", "train.pass_utterances=2")
        return asr_command(*(word for word in words if not word.startswith("exp_dir")), "--stop-stage", "train")

    def step_or_stop(trainer, *arguments, step=Trainer.step):
        if trainer.position.step == 5:
            raise KeyboardInterrupt
        step(trainer, *arguments)

    first = write_sounds(Path("sounds"))
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", step_or_stop)
        assert run(*first)[0] == 1
    (resumed,) = Path("exp/an4/tdnn").iterdir()
    shutil.move("sounds", "moved")
    moved = [word.replace("sounds", "moved") for word in first]
    status, _, err = run(*moved)
    assert status == 0 and "resuming after step 4" in err and "holds the data that the run had" in err, err

    resumed = resumed.rename("aside")
    assert run(*moved)[0] == 0
    (unbroken,) = Path("exp/an4/tdnn").iterdir()
    ours, theirs = (checkpoints.load(folder / "checkpoints/final.pt")["model"] for folder in (resumed, unbroken))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)

    soundfile.write("moved/noise/more.wav", hum(300, 8000), 8000)
    status, _, err = run(*moved)
    assert status == 2 and "other recordings than augment.noise" in err, err


def noisy_step(folder):
    overrides = *write_sounds(folder), "augment.noise_share=1", "augment.reverb_share=1"
    with use_kernels("fused"), simulating(run_kernels=False):
        return second_step(tone_trainer(folder, "transducer", *overrides, device="cuda"))


@pytest.mark.slow
def test_the_sounds_go_to_a_gpu_in_the_batchs_one_copy_and_nothing_waits(tmp_path):
    records = call_on_simulated_gpu(noisy_step, tmp_path)
    assert len(copies_of_the_micro_batch(records)) == 1, records.copies_to_device
    assert not records.waits
