# The sizes that a model gets where its file leaves them `auto`, as model/tdnnf_auto.yaml and model/chain_auto.yaml do.
# For each family, `keys` lists the settings that are sized. `from_hours` maps the least hours of training data to the
# file in model/ that supplies their values.
transducer:
  keys: [channels, width, bottleneck, dilations, embedding, joint_width, predictor_masking]
  from_hours:
    0: tdnnf_small
    2: tdnnf_medium
    30: tdnnf_large
    300: tdnnf_xlarge

chain:
  keys: [channels, width, bottleneck, head_bottleneck, dilations, dropout]
  from_hours:
    0: chain_small
    2: chain_medium
    30: chain_large
    300: chain_xlarge

# This table serves every family. It sizes encoder/conformer_auto.yaml, and names files in encoder/.
encoder:
  keys: [width, layers, heads, feed_forward, kernel, attention_reach, channels]
  from_hours:
    0: conformer_tiny
    2: conformer
    30: conformer_medium
    300: conformer_large
