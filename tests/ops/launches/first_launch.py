import torch

from asr.ops import _first_launch

_first_launch.launch(torch.device("cpu"))
