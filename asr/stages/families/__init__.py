"""What the stages do differently for a transducer and for a chain model."""

from asr.stages.context import Context, once
from asr.stages.families.base import Family
from asr.stages.families.chain import ChainFamily
from asr.stages.families.transducer import TransducerFamily


@once
def family_of(context: Context) -> Family:
    return (ChainFamily if context.settings.family == "chain" else TransducerFamily)(context)
