"""The kernels of the built-in optimizers, each of which updates many tensors at once. Only asr.optim uses them.

A step reads the tensors three times: to measure the gradient, to advance the moments and measure the
direction, and to apply it. The last phase computes the direction again, so no copy of it is kept.
On a GPU, the second phase also applies the step where neither a cap nor a trust ratio can change it.
The reference is each rule's `direction` method.
"""
