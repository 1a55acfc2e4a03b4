"""A small model with one layer of each kind, its padded batches, and a user's own loop."""

import warnings

import jobs
import torch
import torch.nn.functional as F
from torch import nn

from asr.models.layers import spliced_linear
from asr.optim import NaturalGradientSgd

FRAMES = 12


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.planar = nn.Conv2d(1, 6, (1, 4))
        self.temporal = nn.Conv1d(12, 7, 3, padding=2, dilation=2)
        self.spliced = nn.Linear(21, 6, bias=False)
        self.norm = nn.LayerNorm(6)
        self.first = nn.Linear(6, 6)
        self.second = nn.Linear(6, 6)
        self.output = nn.Linear(6, 1)

    def forward(self, x):
        x = self.planar(x[:, None]).tanh().transpose(2, 3).flatten(1, 2)
        x = self.temporal(x).mT.tanh()
        x = self.norm(spliced_linear(self.spliced, x, 2))
        return self.output(self.second(self.first(x).tanh_()).tanh())[..., 0]


def new_model(dtype=torch.float64):
    torch.manual_seed(0)
    return Model().to(dtype)


def new_optimizer(model, **settings):
    return NaturalGradientSgd(model, **{"lr": 0.01, "rank_in": 3, "rank_out": 2} | settings)


def batch(step, like):
    """Return features, targets and the mask of the real frames."""
    generator = torch.Generator().manual_seed(step)
    features = torch.randn(4, FRAMES, 5, generator=generator).to(like)
    lengths = torch.randint(5, FRAMES + 1, (4, 1), generator=generator)
    return features, features.sum(2).sin(), (torch.arange(FRAMES) < lengths).to(like.device)


def loss_of(model, step, part=slice(None)):
    features, targets, real = (x[part] for x in batch(step, next(model.parameters())))
    return (F.mse_loss(model(features).to(targets), targets, reduction="none") * real).sum()


def train(model, optimizer, steps, backward=lambda model, step: loss_of(model, step).backward()):
    for step in steps:
        optimizer.zero_grad()
        backward(model, step)
        optimizer.step()
    return weights(model)


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def plainly_trained(steps, dtype=torch.float64, **settings):
    model = new_model(dtype)
    return train(model, new_optimizer(model, **settings), steps)


def command_and_own_loop(arguments, steps):
    """On each of two ranks, run a command, which joins them, and then train in a loop of one's own under DDP."""
    status = jobs.command(arguments)
    model = new_model()
    optimizer = new_optimizer(model)
    wrapped = nn.parallel.DistributedDataParallel(model)
    part = [slice(0, 1), slice(1, 4)][torch.distributed.get_rank()]
    optimizer.loss_scale = 2  # which undoes DDP's mean
    trained = train(wrapped, optimizer, steps, lambda model, step: (2 * loss_of(model, step, part)).backward())
    return trained.tolist(), status, layers_said_to_be_unseen()


def layers_said_to_be_unseen():
    """Take a step in which only rank 0 calls one layer, and no rank calls the other."""
    model = nn.ModuleDict({"called": nn.Linear(4, 4), "bypassed": nn.Linear(4, 4)})
    optimizer = new_optimizer(model)
    x = torch.randn(9, 4)
    x = F.linear(x, model.called.weight) if torch.distributed.get_rank() else model.called(x)
    F.linear(x, model.bypassed.weight).sum().backward()
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimizer.step()
    return [str(warning.message).partition(" got a gradient")[0] for warning in caught]
