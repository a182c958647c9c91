# All that differs from paper.yaml is our choice.
version: 1
extends: paper.yaml

base: {data: digits, feedforward_width: 20, num_iterations: 400, eval_n_points: 8}

grid:
  lr: [0.2, 0.6]
