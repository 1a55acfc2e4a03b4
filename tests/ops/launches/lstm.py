import torch

from asr.ops.lstm import LayerWeights, lstm

for dtype, width, batch, dropout in (torch.bfloat16, 1024, 192, 0.1), (torch.float32, 1, 1, 0.0):
    layers = [LayerWeights(*weights) for weights in torch.nn.LSTM(1, width, dtype=dtype).all_weights]
    lstm(torch.randn(batch, 1, 1), torch.ones(batch, dtype=torch.int64), layers, dropout).sum().backward()
