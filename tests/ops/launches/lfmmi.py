import torch

from asr.ops import lfmmi

graph = lfmmi.Graph([0], [0], [0], [0.0], [0.0] * 600, [0.0] * 600)
outputs = torch.randn(64, 1, 1)
frames = torch.ones(64, dtype=torch.int64)
lfmmi.denominator(outputs, frames, graph, 0.1)
lfmmi.numerator(outputs, frames, [graph] * 64)
