# The demo's TDNN-F transducer, which trains on a CPU in minutes.
_target_: asr.models.transducer.TdnnfTransducer
channels: 8
width: 128
bottleneck: 48
dilations: [1, 2, 2, 3]
blank_prior: 0.9
