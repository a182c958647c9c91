# All that differs from paper.yaml is our choice, and was fixed before the first run.
# The shards are drawn once: if they were drawn again after each pass, silent nodes would see all of so small a set.
version: 1
extends: paper.yaml

base:
  data: mnist
  arch: feedforward
  feedforward_width: 32
  reshuffle_per_epoch: false
  batch_size: 16
  base_batch_size: null
  num_epochs: 12
  lr_change_epochs: 6,9
  lr_warmup: false
  lr_scaleup: false
  eval_n_points: 1

grid:
  lr: [0.03, 0.1]
