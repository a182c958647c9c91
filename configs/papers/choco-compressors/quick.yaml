# All that differs from paper.yaml is our choice.
version: 1
extends: paper.yaml

base:
  data: digits
  arch: logistic_regression
  scoring: full
  batch_size: 16
  base_batch_size: null
  num_epochs: 20
  lr_change_epochs: 10,15
  lr_warmup: false
  lr_scaleup: false
  compute_optimum: false
  eval_n_points: 1

grid:
  lr: [0.1, 0.4]
