import torch

from asr.ops.resample import resample

resample(torch.randn(1, 1), torch.tensor([1]), torch.tensor([1.0]))
