# All that differs from paper.yaml is our choice. As in the scripts, methods that take two gradients halve the batch,
# and those that send two rows halve k. The values of momentum_beta are the scripts' for MNIST and FEMNIST.
version: 1
extends: paper.yaml

base:
  data: digits
  arch: logistic_regression
  scoring: full
  n_nodes: 10
  partition_data: sorted
  batch_size: 4
  weight_decay: 1e-3
  momentum_factor: 0
  const_lr: true
  num_iterations: 700
  eval_freq: 35
  compute_optimum: false

methods:
  DoCoM:
    <<: &hybrid {batch_size: 2, initial_batch_num: 20, grid: {momentum_beta: [0.01, 0.3]}}
    optimizer: docom_v
    comm_op: compress_top_k
    compress_ratio: 0.95
    consensus_stepsize: 0.2
  BEER: {optimizer: beer_v, comm_op: compress_top_k, compress_ratio: 0.95, consensus_stepsize: 0.2}
  CHOCO-SGD: {optimizer: parallel_choco_v, comm_op: compress_top_k, compress_ratio: 0.9, consensus_stepsize: 0.25}
  GNSD: {optimizer: gnsd}
  GT-HSGD: {<<: *hybrid, optimizer: gt_hsgd}
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0}

grid:
  lr: [0.03, 0.1, 0.3, 1]

seeds: [1, 2, 3]
