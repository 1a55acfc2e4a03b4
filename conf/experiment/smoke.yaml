# @package _global_
# A few steps of any recipe, which show that its data, its model and its decoding work before a long run is started.
train:
  max_steps: 10
