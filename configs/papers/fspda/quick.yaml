# All that differs from paper.yaml is our choice. As in the scripts, the runs of FSPDA against itself share one lr and
# one eta, so that their consensus errors compare.
version: 1
extends: paper.yaml

base:
  data: digits
  arch: logistic_regression
  scoring: full
  batch_size: 16
  momentum_factor: 0
  lr: 0.1
  eta: 1e-4
  num_iterations: 700
  eval_n_points: 14
  eval_subset: 500
  compute_optimum: false

methods:
  # k is 1% of the entries.
  1 link, k: {one_edge: true, compress_ratio: 0.99}
  10 links, k: {edge_fraction: 0.2222, compress_ratio: 0.99}
  45 links, k: {edge_fraction: 1, compress_ratio: 0.99}
  1 link, 10·k: {one_edge: true, compress_ratio: 0.9}
  1 link, 100·k: &one_link {one_edge: true, compress_ratio: 0}
  complete: *one_link
  random graph: {<<: *one_link, graph_topology: random, er_p: 0.5}
  ring: {<<: *one_link, graph_topology: ring}
  FSPDA:
    one_edge: true
    compress_ratio: 0.7
    grid:
      <<: &shared {partition_data: [random, sorted], lr: [0.1, 0.4]}
      eta: [0.001, 0.004, 0.016]
  CHOCO-SGD:
    optimizer: parallel_choco_v
    node_fraction: 0.1
    comm_op: compress_random_k
    compress_ratio: 0.7
    is_biased: true
    grid: {<<: *shared, consensus_stepsize: [0.01, 0.03, 0.1]}
  Swarm-SGD: {optimizer: swarm_sgd, quantize_level: 256, grid: {<<: *shared, side_length: [0.003, 0.01, 0.03]}}

seeds: [1, 2, 3]
