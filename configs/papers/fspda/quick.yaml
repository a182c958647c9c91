# All that differs from paper.yaml is our choice.
version: 1
extends: paper.yaml

base:
  data: digits
  arch: logistic_regression
  scoring: full
  batch_size: 16
  num_iterations: 700
  eval_n_points: 14
  compute_optimum: false
