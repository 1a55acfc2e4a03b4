# What MLPerf's rules fix. It applies only while the optimizer is `lamb`.
betas: ${tuned.lamb_betas}
eps: 1e-9
weight_decay: 1e-3
max_grad_norm: 1.0  # the rules also allow inf
