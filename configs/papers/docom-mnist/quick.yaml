# All that differs from paper.yaml is our choice.
version: 1
extends: paper.yaml

base: {data: digits, feedforward_width: 20}
