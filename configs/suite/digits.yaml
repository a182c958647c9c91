# Non-IID data with noise: the quickstart's problem, in fewer iterations.
version: 1

base:
  data: digits
  arch: logistic_regression
  n_nodes: 8
  graph_topology: ring
  partition_data: sorted
  batch_size: 16
  momentum_factor: 0
  weight_decay: 1e-4
  stop_criteria: iteration
  num_iterations: 400
  eval_n_points: 10

tune:
  metric: mean_train_objective
  target: 0.322
