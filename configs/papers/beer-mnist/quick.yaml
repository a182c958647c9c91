# All that differs from paper.yaml is our choice.
version: 1
extends: paper.yaml

base: {data: digits, raw_pixels: false, feature_scale: 16, batch_size: 16, num_iterations: 600, eval_freq: 30}

seeds: [1, 2, 3]
