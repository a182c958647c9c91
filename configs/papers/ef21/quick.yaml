# All that differs from paper.yaml is our choice.
version: 1
extends: paper.yaml

methods:
  EF21: {data: digits, compress_k: 2, lr: 0.3}

seeds: [1, 2, 3]
