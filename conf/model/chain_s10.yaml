# The TDNN-F of Kaldi's AISHELL s10 recipe: 7,478,272 parameters, and 514 more for each pdf.
_target_: asr.models.chain.TdnnfChain
deltas: regression
constraint_period: 2
