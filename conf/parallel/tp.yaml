# Tensor parallelism: the ranks split the layers, and all work on the same batch.
layout: tp
