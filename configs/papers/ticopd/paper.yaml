# Origins. paper: its abstract. ours: our own choice.
# scripts: the same authors' MNIST experiment in github.com/OscarYau525/docom, since none for TiCoPD was found.
# The pull of CP-SGD and TiCoPD acts multiplied by lr, so it is scaled against it.
version: 1

base:
  data: mnist               # scripts
  arch: feedforward         # paper: a neural network; scripts: this one
  n_nodes: 10               # scripts
  graph_topology: ring      # scripts
  partition_data: sorted    # scripts
  batch_size: 64            # ours: the scripts have 256
  weight_decay: 1e-4        # scripts
  const_lr: true            # paper
  momentum_factor: 0        # ours
  stop_criteria: iteration  # scripts
  num_iterations: 4000      # ours: for half an hour in all
  eval_n_points: 20         # ours
  scoring: quick            # ours
  eval_grad: false          # ours

methods:
  D-PSGD: {optimizer: sgd, grid: &steps {lr: [0.05, 0.25]}}  # ours
  CHOCO-SGD:
    <<: &top_10 {comm_op: compress_top_k, compress_ratio: 0.9}  # ours
    optimizer: parallel_choco_v  # ours
    consensus_stepsize: 0.3  # scripts
    grid: *steps  # ours
  CP-SGD:
    <<: *top_10  # ours
    optimizer: cp_sgd  # ours
    alpha: 0.5  # ours
    grid: {step: [{lr: 0.05, gamma: 2, omega: 1}, {lr: 0.25, gamma: 0.4, omega: 0.2}]}  # ours
  TiCoPD:
    <<: *top_10  # ours
    optimizer: ticopd  # ours
    grid: {step: [{lr: 0.05, theta: 2, eta: 0.1}, {lr: 0.25, theta: 0.4, eta: 0.02}]}  # ours
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0, lr: 0.05}  # ours

seeds: [1, 2, 3]            # ours
