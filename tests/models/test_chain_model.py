import pytest
import torch
import torchaudio
from lfmmi_support import small_lang
from scipy.ndimage import correlate1d
from support import assert_close

from asr.criteria.lfmmi import LfmmiCriterion, LfmmiLoss
from asr.data.batch import Batch, Padded
from asr.models.chain import TdnnfChain
from asr.ops.lfmmi import reference
from asr.optim import Adam

TINY = dict(width=12, bottleneck=4, head_bottleneck=6, dilations=(0, 1, 2))
FRONT_ENDS = [
    dict(full_rate_layers=1),
    dict(full_rate_layers=1, deltas="regression"),
    dict(full_rate_layers=0, channels=2),
]


def test_the_default_is_kaldis_s10_in_size_constraints_and_context():
    with torch.device("meta"):
        model = TdnnfChain().build(40, 4000, 4000)
    assert sum(param.numel() for param in model.parameters()) == 7_478_272 + 514 * 4000
    assert len(model.semi_orthogonal_weights()) == 12 + 1 + 2
    narrow = TdnnfChain(width=32, bottleneck=8, head_bottleneck=8).build(4, 2, 0).eval()
    features, seen = torch.randn(1, 90, 4), []
    narrow.input_norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].requires_grad_()))
    reached = torch.autograd.grad(narrow(features, torch.tensor([90]))[0][0, 15].sum(), seen[0])[0][0].any(1)
    assert reached.nonzero()[[0, -1], 0].tolist() == [45 - 27, 45 + 27]


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_padding_and_company_change_nothing(front_end):
    model, lengths = TdnnfChain(**TINY, **front_end).build(9, 5, 5), torch.tensor([20, 7, 1, 0, 18])
    features = torch.randn(5, 20, 9)
    more = torch.cat([features, torch.randn(5, 4, 9)], 1)
    for mode in True, False:
        (outputs, frames, xent), wider = (model.train(mode)(x, lengths) for x in (features, more))
        assert frames.tolist() == [7, 3, 1, 0, 6] and outputs.shape == (5, 7, 5) and (xent is not None) == mode
        for b, count in enumerate(frames):
            assert_close(wider[0][b, :count], outputs[b, :count])
    for b, count in enumerate(frames):
        assert_close(model(features[b : b + 1, : lengths[b]], lengths[b : b + 1])[0][0, :count], outputs[b, :count])


def test_dropout_follows_kaldis_schedule():
    settings = TdnnfChain(**TINY)
    assert [settings.dropout_at(x) for x in (0, 0.2, 0.35, 0.5, 0.75, 1)] == pytest.approx(
        [0, 0, 0.25, 0.5, 0.25, 0], abs=1e-6
    )
    model, inputs = settings.build(9, 5, 0), (torch.randn(2, 20, 9), torch.tensor([20, 20]))
    assert torch.equal(model(*inputs, 0.1)[0], model(*inputs, 0.1)[0])
    assert not torch.equal(model(*inputs, 0.5)[0], model(*inputs, 0.5)[0])
    assert torch.equal(model.eval()(*inputs, 0.5)[0], model(*inputs, 0.5)[0])


def test_the_constraint_makes_every_factor_semi_orthogonal():
    model = TdnnfChain(**TINY).build(9, 5, 5)
    optimizer = Adam(model.parameters(), 0.0)
    optimizer.constrain(model.semi_orthogonal_weights())
    for _ in range(40):
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
    for weight in model.semi_orthogonal_weights():
        product = weight @ weight.T
        assert_close(product / product[0, 0], torch.eye(len(weight)), 1e-3)


def test_the_criterion_is_kaldis_objective_and_leaves_out_what_has_no_path(device):
    lang, settings = small_lang(phone_order=2), LfmmiLoss(output_l2=0.01)
    texts, frames = ["AN ICE", "A NICE EYE", "I", "NO SUCH WORD"], torch.tensor([6, 2, 3, 6])
    outputs, logits = (torch.randn(4, 6, lang.pdfs, device=device) for _ in range(2))
    outputs[0, 1, 2] = 33
    leaves = outputs.requires_grad_(), logits.requires_grad_()
    batch = Batch(texts, Padded(outputs, frames), Padded(frames, frames), numerators=lang.numerators(texts))
    loss = LfmmiCriterion(settings, lang.denominator)(lambda *_: (outputs, frames, logits), batch, 0.5)
    expected = 0
    for b in 0, 2:
        y, clamped = outputs[b, : frames[b]].cpu(), outputs[b, : frames[b]].cpu().clamp(-30, 30)
        above = reference.log_likelihood(clamped, lang.numerators.graph(texts[b]))
        (targets,) = torch.autograd.grad(above, clamped, retain_graph=True)
        xent = (targets * logits[b, : frames[b]].cpu().log_softmax(1)).sum()
        expected -= (
            above - reference.log_likelihood(clamped, lang.denominator, 0.1) - 0.005 * y.square().sum() + 0.1 * xent
        )
        expected += 0.01 * (y - clamped).square().sum()
    assert loss.unalignable.tolist() == [False, True, False, True]
    assert_close(
        (loss.total, *torch.autograd.grad(loss.total, leaves)), (expected, *torch.autograd.grad(expected, leaves)), 1e-4
    )


def test_cepstra_are_torchaudios():
    audio, options = torch.randn(1, 4000), dict(n_mels=40)
    mfcc = torchaudio.transforms.MFCC(n_mfcc=40, log_mels=True, melkwargs=options)
    log_mels = (mfcc.MelSpectrogram(audio) + 1e-6).log().mT
    for cepstra, expected in (True, mfcc(audio).mT), (False, log_mels):
        found = (
            TdnnfChain(width=8, cepstra=cepstra).build(40, 4, 0).deltas(log_mels, torch.ones_like(log_mels[..., :1]))
        )
        torch.testing.assert_close(found[..., :40], expected, atol=1e-4, rtol=0)


def test_regression_deltas_are_those_of_kaldis_add_deltas():
    # These are the filters of add-deltas --delta-order=2 --delta-window=2, which repeats the frames at both ends.
    filters = [[1.0], [-0.2, -0.1, 0, 0.1, 0.2], [0.04, 0.04, 0.01, -0.04, -0.1, -0.04, 0.01, 0.04, 0.04]]
    lengths = torch.tensor([12, 7, 3, 1])
    mask = (torch.arange(12) < lengths[:, None])[:, :, None].float()
    features = torch.randn(4, 12, 5) * mask
    found = TdnnfChain(width=8, deltas="regression").build(5, 4, 0).deltas(features, mask)
    for row, length in enumerate(lengths):
        parts = [correlate1d(features[row, :length].numpy(), each, axis=0, mode="nearest") for each in filters]
        assert_close(found[row, :length], torch.cat([torch.from_numpy(part) for part in parts], 1))
