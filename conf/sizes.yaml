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
