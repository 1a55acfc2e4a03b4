# Lattice-free MMI, which makes the run a chain model. Use it with decode=graph.
_target_: asr.criteria.lfmmi.LfmmiLoss
