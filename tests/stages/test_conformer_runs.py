import pytest
from own_data import command, write_folder
from support import scalars, tone_conformer_recipe, write_tone_corpus

from asr.compose import compose
from asr.stages import sizing


@pytest.mark.parametrize(
    ("recipe", "overrides", "term"),
    [
        ("an4/rnnt", "optim=natural_gradient encoder.positions=transformer_xl decode=greedy", "ctc"),
        ("an4/tdnn", "optim=muon encoder.subsampling=3 decode.lm_weights=[10] decode.penalties=[0]", "lfmmi"),
    ],
)
@pytest.mark.slow
def test_a_conformers_loss_falls_under_either_head(asr_command, tmp_path, recipe, overrides, term):
    write_tone_corpus(tmp_path / "corpus")
    more = *overrides.split(), "train.epochs=4", "augment=none"
    status, _, err = asr_command(*tone_conformer_recipe(tmp_path, *more, recipe=recipe))
    assert status == 0, err
    losses = [loss for _, loss in scalars(tmp_path / "run")[f"train/{term}_loss"]]
    assert sum(losses[-5:]) < 0.92 * sum(losses[:5])


def test_the_custom_recipe_sizes_its_conformer_by_the_hours_and_the_band(tmp_path):
    write_folder(tmp_path / "data", rate=8000)
    _, recipe, *given = command(tmp_path, "conformer", "encoder.layers=3")
    encoder = compose(recipe, given).model.encoder
    assert (encoder.width, encoder.layers, encoder.input_bins) == (96, 3, 58)
    widths = [sizing.model_sizes("transducer", hours)["encoder.width"] for hours in (1.9, 2, 100, 960)]
    assert widths == [96, 128, 256, 512]
