# A nonconvex problem: a small dense network, with momentum, on shards of few classes.
version: 1

base:
  data: digits
  arch: feedforward
  feedforward_width: 8
  n_nodes: 16
  graph_topology: torus
  partition_data: dirichlet
  dirichlet_alpha: 0.1
  batch_size: 8
  momentum_factor: 0.9
  weight_decay: 1e-4
  stop_criteria: iteration
  num_iterations: 300
  eval_n_points: 10
  eval_subset: 512

tune:
  metric: mean_train_objective
  target: 0.914
