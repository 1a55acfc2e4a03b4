# @package _global_
# The Conformer transducer of custom/conformer, for recognising speech while it arrives. See docs/streaming.md.
defaults:
  - /custom/conformer
  - override /encoder: conformer_streaming_auto
  - _self_

features:
  digital_silence: keep  # a stream cannot cut it out, so the model should have heard it
