# This experiment needs no data, so it is quick at full size.
version: 1
extends: paper.yaml
