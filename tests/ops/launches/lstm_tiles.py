"""Every tile that the card can take, at MLPerf's width and with a batch that fills every multiprocessor."""

import torch

from asr.ops.lstm import LayerWeights, gpu, lstm

layers = [LayerWeights(*torch.nn.LSTM(1, 1024, dtype=torch.bfloat16).all_weights[0])]
x = torch.randn(1024, 1, 1)
for name in gpu.usable_tiles(x.device):
    with gpu.using_tiles(name):
        lstm(x, torch.ones(1024, dtype=torch.int64), layers, 0.1).sum().backward()
