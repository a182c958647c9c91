# All that differs from paper.yaml is our choice.
version: 1
extends: paper.yaml

base: {batch_size: 10, num_iterations: 600, eval_n_points: 10}

seeds: [1, 2, 3]
