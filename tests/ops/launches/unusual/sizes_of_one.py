"""Triton treats an integer argument of 1 as a constant, which makes a kernel of its own. These are in float32."""

import torch

from asr import ops
from asr.ops import lfmmi
from asr.ops.lstm import LayerWeights, lstm
from asr.ops.norm_block import NormSettings, norm_block

x = torch.randn(1, 1, 1, requires_grad=True)
one = torch.tensor([1])
zero = torch.tensor([0])
no_targets = torch.ones(1, 0, dtype=torch.int64)
graph = lfmmi.Graph([0], [0], [0], [0.0], [0.0], [0.0])
settings = NormSettings(relu=False, bypass_scale=0.66, momentum=0.1, eps=1e-5)

ops.joint_rnnt_loss(x, x, torch.randn(2, 1), torch.randn(2), no_targets, one, zero).sum().backward()
ops.joint_tdt_loss(x, x, torch.randn(3, 1), torch.randn(3), no_targets, one, zero, [1]).sum().backward()
ops.ctc_loss(x.expand(1, 1, 2), no_targets, one, zero)[0].sum().backward()
lstm(x, one, [LayerWeights(*torch.nn.LSTM(1, 1).all_weights[0])]).sum().backward()
lfmmi.denominator(x, one, graph, 0.1)
lfmmi.numerator(x, one, [graph])
norm_block(x, torch.ones(1, 1, 1), None, None, *torch.ones(2, 1), settings).sum().backward()
