# Tensor parallelism within groups of ranks, and data parallelism across the groups.
layout: hybrid
