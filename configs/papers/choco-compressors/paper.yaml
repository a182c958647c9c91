# Origins. paper: section 5 of arXiv 1907.09356, as submitted to ICLR. ours: our own choice.
# scripts: the CIFAR-10 example of github.com/epfml/ChocoSGD.
version: 1

base:
  data: cifar10                           # paper
  arch: resnet20                          # paper
  n_nodes: 8                              # paper
  graph_topology: ring                    # paper
  partition_data: random                  # paper
  reshuffle_per_epoch: true               # paper
  num_epochs: 300                         # paper
  batch_size: 128                         # scripts
  momentum_factor: 0.9                    # paper
  use_nesterov: true                      # scripts
  weight_decay: 1e-4                      # scripts: the paper tunes it
  lr: 0.1                                 # paper: where the warm-up starts
  lr_schedule_scheme: custom_multistep    # paper
  lr_warmup: true                         # paper
  lr_warmup_epochs: 5                     # paper
  lr_change_epochs: 150,225               # paper
  lr_scaleup: true                        # scripts
  lr_scaleup_factor: 3                    # scripts: a node and its neighbours on the ring
  eval_n_points: 30                       # ours
  scoring: quick                          # ours
  eval_grad: false                        # ours

methods:
  all-reduce: {optimizer: sgd, graph_topology: complete}  # paper
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0}  # ours
  "CHOCO: QSGD 16 bits": {optimizer: parallel_choco, comm_op: quantize_qsgd, quantize_level: 16, is_biased: true, grid: {consensus_stepsize: [0.4, 0.9]}}  # paper; γ: ours
  "CHOCO: QSGD 8 bits": {optimizer: parallel_choco, comm_op: quantize_qsgd, quantize_level: 8, is_biased: true, grid: {consensus_stepsize: [0.4, 0.9]}}  # paper; γ: ours
  "CHOCO: QSGD 4 bits": {optimizer: parallel_choco, comm_op: quantize_qsgd, quantize_level: 4, is_biased: true, grid: {consensus_stepsize: [0.1, 0.3]}}  # paper; γ: ours
  "CHOCO: QSGD 2 bits": {optimizer: parallel_choco, comm_op: quantize_qsgd, quantize_level: 2, is_biased: true, grid: {consensus_stepsize: [0.025, 0.075]}}  # paper; γ: ours
  "CHOCO: random 50%": {optimizer: parallel_choco, comm_op: compress_random_k, compress_ratio: 0.5, is_biased: true, grid: {consensus_stepsize: [0.2, 0.45]}}  # paper; γ: ours
  "CHOCO: random 10%": {optimizer: parallel_choco, comm_op: compress_random_k, compress_ratio: 0.9, is_biased: true, grid: {consensus_stepsize: [0.04, 0.1]}}  # paper; γ: ours
  "CHOCO: random 1%": {optimizer: parallel_choco, comm_op: compress_random_k, compress_ratio: 0.99, is_biased: true, grid: {consensus_stepsize: [0.004, 0.01]}}  # paper; γ: ours
  "CHOCO: top 50%": {optimizer: parallel_choco, comm_op: compress_top_k, compress_ratio: 0.5, grid: {consensus_stepsize: [0.4, 0.8]}}  # paper; γ: ours
  "CHOCO: top 10%": {optimizer: parallel_choco, comm_op: compress_top_k, compress_ratio: 0.9, grid: {consensus_stepsize: [0.1, 0.3]}}  # paper; γ: ours
  "CHOCO: top 1%": {optimizer: parallel_choco, comm_op: compress_top_k, compress_ratio: 0.99, grid: {consensus_stepsize: [0.015, 0.04]}}  # paper; γ: ours
  "CHOCO: sign": {optimizer: parallel_choco, comm_op: sign, grid: {consensus_stepsize: [0.2, 0.45]}}  # paper; γ: scripts (0.45) and ours
  "DCD: QSGD 16 bits": {optimizer: dcd_psgd, comm_op: quantize_qsgd, quantize_level: 16}  # paper
  "DCD: QSGD 8 bits": {optimizer: dcd_psgd, comm_op: quantize_qsgd, quantize_level: 8}  # paper
  "DCD: QSGD 4 bits": {optimizer: dcd_psgd, comm_op: quantize_qsgd, quantize_level: 4}  # paper
  "DCD: QSGD 2 bits": {optimizer: dcd_psgd, comm_op: quantize_qsgd, quantize_level: 2}  # paper
  "DCD: random 50%": {optimizer: dcd_psgd, comm_op: unbiased_random_k, compress_ratio: 0.5}  # paper
  "DCD: random 10%": {optimizer: dcd_psgd, comm_op: unbiased_random_k, compress_ratio: 0.9}  # paper
  "DCD: random 1%": {optimizer: dcd_psgd, comm_op: unbiased_random_k, compress_ratio: 0.99}  # paper
  "DCD: top 50%": {optimizer: dcd_psgd, comm_op: compress_top_k, compress_ratio: 0.5}  # paper
  "DCD: top 10%": {optimizer: dcd_psgd, comm_op: compress_top_k, compress_ratio: 0.9}  # paper
  "DCD: top 1%": {optimizer: dcd_psgd, comm_op: compress_top_k, compress_ratio: 0.99}  # paper
  "DCD: sign": {optimizer: dcd_psgd, comm_op: sign}  # paper
  "ECD: QSGD 16 bits": {optimizer: ecd_psgd, comm_op: quantize_qsgd, quantize_level: 16}  # paper
  "ECD: QSGD 8 bits": {optimizer: ecd_psgd, comm_op: quantize_qsgd, quantize_level: 8}  # paper
  "ECD: QSGD 4 bits": {optimizer: ecd_psgd, comm_op: quantize_qsgd, quantize_level: 4}  # paper
  "ECD: QSGD 2 bits": {optimizer: ecd_psgd, comm_op: quantize_qsgd, quantize_level: 2}  # paper
  "ECD: random 50%": {optimizer: ecd_psgd, comm_op: unbiased_random_k, compress_ratio: 0.5}  # paper
  "ECD: random 10%": {optimizer: ecd_psgd, comm_op: unbiased_random_k, compress_ratio: 0.9}  # paper
  "ECD: random 1%": {optimizer: ecd_psgd, comm_op: unbiased_random_k, compress_ratio: 0.99}  # paper
  "ECD: top 50%": {optimizer: ecd_psgd, comm_op: compress_top_k, compress_ratio: 0.5}  # paper
  "ECD: top 10%": {optimizer: ecd_psgd, comm_op: compress_top_k, compress_ratio: 0.9}  # paper
  "ECD: top 1%": {optimizer: ecd_psgd, comm_op: compress_top_k, compress_ratio: 0.99}  # paper
  "ECD: sign": {optimizer: ecd_psgd, comm_op: sign}  # paper

grid:
  base_batch_size: [24, 64]               # scripts: peak steps of 1.6 and 0.6

seeds: [1, 2, 3]                          # paper: three runs
