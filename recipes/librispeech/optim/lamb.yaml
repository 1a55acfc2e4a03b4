# The settings of LAMB that MLPerf's rules fix. This file applies only with optim=lamb.
betas: ${tuned.lamb_betas}
eps: 1e-9
weight_decay: 1e-3
max_grad_norm: 1.0  # the rules also allow inf
