# Data parallelism with the weights, the gradients and the optimizer's state sharded over the ranks.
layout: fsdp
