# All that differs from paper.yaml is our choice.
version: 1
extends: paper.yaml

base:
  data: digits
  arch: logistic_regression
  scoring: full
  n_nodes: 16
  batch_size: 8
  weight_decay: 1e-3
  stop_criteria: iteration
  num_iterations: 320
  eval_n_points: 8
  compute_optimum: false

grid:
  partition_data: [random, sorted]
  lr: [0.1, 0.3, 1, 3]
