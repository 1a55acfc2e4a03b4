from torch import nn

from asr.models.encoders.tdnnf import TdnnfEncoderSettings
from asr.models.lstm import LstmTransducerHead
from asr.models.transducer import TransducerHead

WIDTH = 8


def random_head(classes, durations=(), stateless=False, monotonic=False, spread=0.7):
    shared = dict(joint_width=WIDTH, durations=durations, monotonic=monotonic)
    shared["encoder"] = TdnnfEncoderSettings(width=4, bottleneck=2, channels=1, dilations=(1,))
    settings = TransducerHead(**shared) if stateless else LstmTransducerHead(predictor_width=WIDTH, **shared)
    model = settings.build(4, classes, 0).eval().requires_grad_(False)
    for param in *model.joint.parameters(), *([] if stateless else model.predictor.parameters()):
        nn.init.normal_(param, std=spread)
    return model
