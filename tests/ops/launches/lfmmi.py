import torch

from asr.ops import lfmmi

for batch, states in (1, 1), (64, 600):
    graph = lfmmi.Graph([0], [0], [0], [0.0], [0.0] * states, [0.0] * states)
    outputs, frames = torch.randn(batch, 1, 1), torch.ones(batch, dtype=torch.int64)
    lfmmi.denominator(outputs, frames, graph, 0.1)
    lfmmi.numerator(outputs, frames, [graph] * batch)
