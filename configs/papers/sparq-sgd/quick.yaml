# All that differs from paper.yaml is our choice.
version: 1
extends: paper.yaml

base: {data: digits, n_nodes: 10, lr: 50, num_iterations: 3000, max_bits: 2e6, consensus_stepsize: 0.15, eval_n_points: 40}

methods:
  SPARQ-SGD: {optimizer: sparq_sgd, comm_op: compress_top_k+sign, local_step: 5, c_init: 2, c_incre: 0}
  CHOCO signs of top-k: {optimizer: parallel_choco_v, comm_op: compress_top_k+sign}
  CHOCO top-k: {optimizer: parallel_choco_v, comm_op: compress_top_k}
  CHOCO sign: {optimizer: parallel_choco_v, comm_op: sign, consensus_stepsize: 0.45}
  D-PSGD: {optimizer: sgd, max_bits: 4e7}
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0}
