# All that differs from paper.yaml is our choice.
version: 1
extends: paper.yaml

base:
  data: digits
  arch: logistic_regression
  scoring: full
  batch_size: 32
  weight_decay: 1e-3
  num_iterations: 1000
  eval_n_points: 20
  compute_optimum: false

methods:
  D-PSGD: {optimizer: sgd, grid: {lr: [0.2, 0.5, 1.25]}}
  CHOCO-SGD:
    <<: &top_10 {comm_op: compress_top_k, compress_ratio: 0.9}
    optimizer: parallel_choco_v
    grid: {lr: [0.2, 0.5, 1.25], consensus_stepsize: [0.15, 0.3, 0.6]}
  CP-SGD:
    <<: *top_10
    optimizer: cp_sgd
    alpha: 0.5
    grid:
      step:
        - {lr: 0.2, gamma: 0.25, omega: 0.175}
        - {lr: 0.2, gamma: 0.5, omega: 0.25}
        - {lr: 0.2, gamma: 1, omega: 0.35}
        - {lr: 0.5, gamma: 0.1, omega: 0.07}
        - {lr: 0.5, gamma: 0.2, omega: 0.1}
        - {lr: 0.5, gamma: 0.4, omega: 0.14}
        - {lr: 1.25, gamma: 0.04, omega: 0.028}
        - {lr: 1.25, gamma: 0.08, omega: 0.04}
        - {lr: 1.25, gamma: 0.16, omega: 0.056}
  TiCoPD:
    <<: *top_10
    optimizer: ticopd
    grid:
      step:
        - {lr: 0.2, theta: 0.25, eta: 0.0125}
        - {lr: 0.2, theta: 0.5, eta: 0.025}
        - {lr: 0.2, theta: 1, eta: 0.05}
        - {lr: 0.5, theta: 0.1, eta: 0.005}
        - {lr: 0.5, theta: 0.2, eta: 0.01}
        - {lr: 0.5, theta: 0.4, eta: 0.02}
        - {lr: 1.25, theta: 0.04, eta: 0.002}
        - {lr: 1.25, theta: 0.08, eta: 0.004}
        - {lr: 1.25, theta: 0.16, eta: 0.008}
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0, lr: 0.2}
