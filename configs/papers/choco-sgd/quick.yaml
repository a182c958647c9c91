# All that differs from paper.yaml is our choice. On 65 parameters, 2-bit QSGD is as noisy as 4-bit QSGD on 2,001.
version: 1
extends: paper.yaml

base: {data: digits, bias: true, weight_decay: 7e-4, num_epochs: 4, lr_offset: 100, eval_n_points: 14, eval_subset: 500}

methods:
  D-PSGD: {optimizer: sgd}
  CHOCO top-k: {optimizer: parallel_choco, comm_op: compress_top_k, compress_k: 6, consensus_stepsize: 0.3}
  CHOCO random-k: {optimizer: parallel_choco, comm_op: compress_random_k, compress_k: 6, is_biased: true, consensus_stepsize: 0.1}
  CHOCO QSGD: {optimizer: parallel_choco, comm_op: quantize_qsgd, quantize_level: 2, is_biased: true, consensus_stepsize: 0.34}
  DCD random-k: {optimizer: dcd_psgd, comm_op: unbiased_random_k, compress_k: 6}
  DCD QSGD: {optimizer: dcd_psgd, comm_op: quantize_qsgd, quantize_level: 2}
  ECD random-k: {optimizer: ecd_psgd, comm_op: unbiased_random_k, compress_k: 6}
  ECD QSGD: {optimizer: ecd_psgd, comm_op: quantize_qsgd, quantize_level: 2}
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0}

grid:
  lr: [5, 20, 80]

seeds: [1, 2, 3]
