# All that differs from paper.yaml is our choice, and was fixed before the first run. The rows have about unit length, as epsilon's have.
# The step is c·N/(t + d) for N = 60,000 and d = 784, so lr is c·N. The authors' tuning gave c = 0.1 for CHOCO-SGD and D-PSGD.
version: 1
extends: paper.yaml

base: {data: mnist, feature_scale: 0.0357, weight_decay: 1.67e-5, lr_offset: 784, eval_n_points: 16}

methods:
  D-PSGD: {optimizer: sgd, grid: &steps {lr: [1800, 6000, 18000]}}
  CHOCO top-k: {optimizer: parallel_choco, comm_op: compress_top_k, compress_k: 8, consensus_stepsize: 0.04, grid: *steps}
  CHOCO random-k: {optimizer: parallel_choco, comm_op: compress_random_k, compress_k: 8, is_biased: true, consensus_stepsize: 0.01, grid: *steps}
  CHOCO QSGD: {optimizer: parallel_choco, comm_op: quantize_qsgd, quantize_level: 4, is_biased: true, consensus_stepsize: 0.34, grid: *steps}
  DCD random-k: {optimizer: dcd_psgd, comm_op: unbiased_random_k, compress_k: 8, grid: &smaller {lr: [0.06, 6, 600, 6000]}}
  DCD QSGD: {optimizer: dcd_psgd, comm_op: quantize_qsgd, quantize_level: 4, grid: *smaller}
  ECD random-k: {optimizer: ecd_psgd, comm_op: unbiased_random_k, compress_k: 8, grid: *smaller}
  ECD QSGD: {optimizer: ecd_psgd, comm_op: quantize_qsgd, quantize_level: 4, grid: *smaller}
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0, grid: *steps}

seeds: [1, 2, 3]
