# The LF-MMI and cross-entropy heads, over the encoder that encoder=NAME chooses.
_target_: asr.models.chain.ChainHead
