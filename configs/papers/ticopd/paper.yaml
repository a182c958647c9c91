# Origins. paper: its abstract. ours: our own choice.
# scripts: the same authors' MNIST experiment in github.com/OscarYau525/docom, since none for TiCoPD was found.
# Each step is tried with a weak and a strong pull. That of CP-SGD and TiCoPD acts multiplied by lr, so it is scaled.
version: 1

base:
  data: mnist               # scripts
  arch: feedforward         # paper: a neural network; scripts: this one
  n_nodes: 10               # scripts
  graph_topology: ring      # scripts
  partition_data: sorted    # scripts
  batch_size: 256           # scripts
  weight_decay: 1e-4        # scripts
  const_lr: true            # paper
  momentum_factor: 0        # ours
  stop_criteria: iteration  # scripts
  num_iterations: 20000     # ours
  eval_n_points: 50         # ours
  scoring: quick            # ours
  eval_grad: false          # ours

methods:
  D-PSGD: {optimizer: sgd, grid: {lr: [0.01, 0.05, 0.25]}}  # ours
  CHOCO-SGD:
    <<: &top_10 {comm_op: compress_top_k, compress_ratio: 0.9}  # ours
    optimizer: parallel_choco_v  # ours
    grid: {lr: [0.01, 0.05, 0.25], consensus_stepsize: [0.15, 0.3]}  # ours
  CP-SGD:
    <<: *top_10  # ours
    optimizer: cp_sgd  # ours
    alpha: 0.5  # ours
    grid:
      step:
        - {lr: 0.01, gamma: 5, omega: 3.5}  # ours
        - {lr: 0.01, gamma: 10, omega: 5}  # ours
        - {lr: 0.05, gamma: 1, omega: 0.7}  # ours
        - {lr: 0.05, gamma: 2, omega: 1}  # ours
        - {lr: 0.25, gamma: 0.2, omega: 0.14}  # ours
        - {lr: 0.25, gamma: 0.4, omega: 0.2}  # ours
  TiCoPD:
    <<: *top_10  # ours
    optimizer: ticopd  # ours
    grid:
      step:
        - {lr: 0.01, theta: 5, eta: 0.25}  # ours
        - {lr: 0.01, theta: 10, eta: 0.5}  # ours
        - {lr: 0.05, theta: 1, eta: 0.05}  # ours
        - {lr: 0.05, theta: 2, eta: 0.1}  # ours
        - {lr: 0.25, theta: 0.2, eta: 0.01}  # ours
        - {lr: 0.25, theta: 0.4, eta: 0.02}  # ours

seeds: [1, 2, 3]            # ours
