"""NaturalGradientSgd against Kaldi's own nnet3-train, which ASR_KALDI or the PATH must lead to."""

import os
import re
import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from asr.models.layers import spliced_linear
from asr.optim import NaturalGradientSgd

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kaldi")]
STEPS, SEQUENCES, FRAMES, BINS, PDFS = 24, 4, 15, 8, 9
CAPS = {"convolution": 0.3, "spliced": 0.5, "affine": 0.5}
WHOLE_CAP = 0.45
LR = 0.01


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(1, 8, 3)
        self.spliced = nn.Linear(3 * 8 * (BINS - 2), 10, bias=False)
        self.affine = nn.Linear(10, PDFS)

    def forward(self, features):
        x = F.pad(features[:, None], (0, 0, 2, 2), "replicate")  # as nnet3-get-egs does
        x = self.convolution(x).permute(0, 2, 3, 1).flatten(2).relu()
        # Kaldi never computes the first and the last frame, which here are padding.
        return self.affine(spliced_linear(self.spliced, x, 1))[:, 1:-1].log_softmax(2)


def config(l2, learning_rates):
    def common(name):
        return f"learning-rate={learning_rates[name]} l2-regularize={l2} max-change={CAPS[name]} rank-in=4 rank-out=3"

    shape = f"num-filters-in=1 num-filters-out=8 height-in={BINS} height-out={BINS - 2}"
    hidden = 8 * (BINS - 2)
    components = {
        "convolution": f"TimeHeightConvolutionComponent {shape} height-offsets=0,1,2 time-offsets=-1,0,1",
        "relu": f"RectifiedLinearComponent dim={hidden}",
        "spliced": f"TdnnComponent input-dim={hidden} output-dim=10 time-offsets=-1,0,1 use-bias=false",
        "affine": f"NaturalGradientAffineComponent input-dim=10 output-dim={PDFS}",
        "softmax": f"LogSoftmaxComponent dim={PDFS}",
    }
    lines = [f"input-node name=input dim={BINS}"]
    for below, (name, kind) in zip(["input", *components], components.items(), strict=False):
        lines.append(f"component name={name} type={kind} {common(name) if name in CAPS else ''}")
        lines.append(f"component-node name={name} component={name} input={below}")
    return "\n".join([*lines, "output-node name=output input=softmax objective=linear", ""])


def weights_in(path):
    """Return the parameters of a model in Kaldi's text format, in the order of `Model`'s."""
    lists = re.findall(r"<(?:Linear|Bias)Params>\s*\[([^]]*)]", path.read_text())
    return [torch.tensor([float(word) for word in text.split()]) for text in lists if text.split()]


@pytest.fixture(scope="module")
def kaldi(tmp_path_factory):
    programs = os.environ.get("ASR_KALDI")  # if it is set, a missing Kaldi is a failure
    if programs is None and shutil.which("nnet3-train") is None:
        pytest.skip("Kaldi is not installed: set ASR_KALDI to the folder that holds nnet3-train")
    folder = tmp_path_factory.mktemp("kaldi")

    def run(command):
        program, *arguments = command.split()
        done = subprocess.run([os.path.join(programs or "", program), *arguments], cwd=folder, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()

    generator = torch.Generator().manual_seed(0)
    features = torch.randn(STEPS * SEQUENCES, FRAMES, BINS, generator=generator).cumsum(2) / 2
    pdfs = (features @ torch.randn(BINS, PDFS, generator=generator)).argmax(2)
    with open(folder / "features", "w") as matrices, open(folder / "posteriors", "w") as posteriors:
        for number, (frames, labels) in enumerate(zip(features.tolist(), pdfs.tolist(), strict=True)):
            print(f"u{number} [", "\n".join(" ".join(map(repr, frame)) for frame in frames), "]", file=matrices)
            print(f"u{number}", *(f"[ {label} 1 ]" for label in labels), file=posteriors)
    sizes = f"--num-pdfs={PDFS} --num-frames={FRAMES} --left-context=2 --right-context=2"
    run(f"nnet3-get-egs --compress=false {sizes} ark:features ark:posteriors ark,scp:examples,all")
    return folder, run, list(zip(features.split(SEQUENCES), pdfs.split(SEQUENCES), strict=True))


@pytest.mark.parametrize(
    ("l2", "momentum", "backstitch", "interval"),
    [(0, 0, 0, 1), (0.05, 0, 0, 1), (0.05, 0.5, 0, 1), (0.05, 0, 0.3, 1), (0.05, 0, 0.3, 4)],
)
def test_24_steps_change_the_weights_as_in_kaldi(kaldi, l2, momentum, backstitch, interval):
    reports = compare(kaldi, STEPS, {"convolution": 0, "spliced": LR, "affine": LR}, l2, momentum, backstitch, interval)
    assert any(report.layer_factor.min() < 1 for report in reports)
    assert any(report.model_factor < 1 for report in reports)
    assert any(report.layer_factor[1:].max() == 1 for report in reports)  # or the caps would hide a wrong step size


def test_a_2d_convolution_changes_as_in_kaldi_while_both_update_at_every_step(kaldi):
    """Kaldi goes on updating this layer's estimates at every step, where we turn to every fourth."""
    compare(kaldi, 12, dict.fromkeys(CAPS, LR), l2=0.05, momentum=0.5)


def compare(kaldi, steps, learning_rates, l2, momentum, backstitch=0, interval=1):
    folder, run, batches = kaldi
    (folder / "config").write_text(config(l2, learning_rates))
    run("nnet3-init --binary=false config first")
    (folder / "chosen").write_text("".join((folder / "all").read_text().splitlines(True)[: steps * SEQUENCES]))
    run(f"nnet3-merge-egs --minibatch-size={SEQUENCES} scp:chosen ark:batches")
    # Kaldi draws which step of each interval is backstitched. With this seed and glibc, it is the first.
    options = f"--srand=14 --backstitch-training-scale={backstitch} --backstitch-training-interval={interval}"
    options += f" --momentum={momentum} --max-param-change={WHOLE_CAP}"
    run(f"nnet3-train --use-gpu=no --binary=false {options} first ark:batches last")

    model = Model()
    first = weights_in(folder / "first")
    nn.utils.vector_to_parameters(torch.cat(first), model.parameters())
    groups = [
        {"params": layer.named_parameters(name), "lr": learning_rates[name], "max_change_per_layer": CAPS[name]}
        for name, layer in model.named_children()
    ]
    settings = dict(rank_in=4, rank_out=3, max_change=WHOLE_CAP, backstitch=backstitch, backstitch_interval=interval)
    optimizer = NaturalGradientSgd(model, LR, momentum, l2=l2, params=groups, **settings)
    optimizer.sequences = SEQUENCES
    reports = []
    for features, pdfs in batches[:steps]:

        def closure(features=features, pdfs=pdfs):
            optimizer.zero_grad()
            F.nll_loss(model(features).mT, pdfs, reduction="sum").backward()

        optimizer.step(closure)
        reports.append(optimizer.report)

    for param, start, end in zip(model.parameters(), first, weights_in(folder / "last"), strict=True):
        assert (param.detach().flatten() - end).norm() <= 1e-4 * (end - start).norm()
    return reports
