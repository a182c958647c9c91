# Linear speed-up: at a constant step, the error at which SGD settles falls as 1/n.
version: 1

base:
  data: least_squares
  arch: least_squares
  data_dim: 10
  num_train_samples: 20000
  partition_data: random
  graph_topology: ring
  batch_size: 1
  lr: 0.01
  momentum_factor: 0
  weight_decay: 0
  stop_criteria: iteration
  num_iterations: 2000
  eval_n_points: 40

grid: {n_nodes: [4, 8, 16, 32]}
methods: [D-PSGD, all-reduce]
seeds: [1, 2, 3]
