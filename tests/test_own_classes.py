"""Users' own classes and recipes work, those that were written for the first release too."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar

import pytest
from torch import nn

from asr.compose import compose
from asr.errors import UserError
from asr.export import sherpa
from asr.export.layouts import TransducerLayout
from asr.families import family_of
from asr.models.transducer import TransducerSettings
from asr.text.transducer_lang import Lang
from asr.text.units import Units, UnitSettings


class Gru(nn.GRU):
    def forward(self, features, lengths):
        return super().forward(features[:, ::2])[0], (lengths + 1) // 2


@dataclass(frozen=True)
class FortyBins(TransducerSettings):
    def encoder(self, bins):
        return Gru(40, self.width, batch_first=True)


@pytest.fixture
def with_model(tmp_path, monkeypatch):
    def settings(cls, *overrides):
        monkeypatch.setattr("asr.models.Own", cls, raising=False)
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/own.yaml").write_text("_target_: asr.models.Own\nwidth: 8\n")
        return compose("demo", ["model=own", *overrides], [tmp_path])

    return settings


def test_a_built_in_encoder_is_measured_on_the_runs_features(with_model):
    settings = with_model(FortyBins, "features=fbank40")
    lang = Lang(Units.fit(["a b"], UnitSettings("char")), None)
    assert family_of(settings).spelling(lang).frames_per_label == 2
    assert "timestamps by 0.5" in TransducerLayout(None, settings).caveats(lang.units.symbols)[0]


@dataclass(frozen=True)
class WithFamily(FortyBins):
    family: str = "gru"


@pytest.mark.parametrize("value", ["gru", "base", "ctc", "wav2vec2.0"])
def test_a_model_may_have_a_setting_named_family(with_model, value):
    settings = with_model(WithFamily, f"model.family={value}")
    assert settings.model.family == value and family_of(settings).description == "a transducer"


@pytest.mark.parametrize("group", ["encoder", "kernels"])
def test_a_recipe_may_lie_in_a_folder_with_the_name_of_a_newer_group(tmp_path, group):
    (tmp_path / group).mkdir()
    (tmp_path / group / "big.yaml").write_text("# @package _global_\ndefaults: [/demo, _self_]\nseed: 7\n")
    assert compose(f"{group}/big", [], [tmp_path]).seed == 7


@dataclass(frozen=True)
class Unsplittable(FortyBins):
    tensor_parallel_obstacle: ClassVar[str] = "a GRU"


def test_a_model_can_say_that_its_layers_cannot_be_split(with_model):
    with pytest.raises(UserError, match="parallel=tp cannot split a GRU"):
        with_model(Unsplittable, "parallel=tp")


def test_exporting_a_model_of_another_family_is_refused_with_a_reason(tmp_path, monkeypatch):
    family = SimpleNamespace(description="an attention model", export_obstacle=None)
    run = SimpleNamespace(settings=None, family=family, load=lambda: (object(), nn.Linear(1, 1), None))
    monkeypatch.setattr(sherpa, "TrainedRun", lambda *_: run)
    with pytest.raises(UserError, match="it is an attention model"):
        sherpa.export(tmp_path, tmp_path / "out")
