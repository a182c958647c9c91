# All that differs from paper.yaml is our choice.
version: 1
extends: paper.yaml

base: {data: digits, feature_scale: 0.6, batch_size: 10, num_iterations: 600, eval_freq: 30}

seeds: [1, 2, 3]
