# Origins. scripts: experiment_epsilon_final.py of github.com/epfml/ChocoSGD. ours: our own choice.
# The scripts' step is c·N/(t + d) for N = 400,000 samples of d = 2,000 features, so lr is c·N.
version: 1

base:
  data: epsilon                       # scripts
  arch: binary_logistic               # scripts
  bias: false                         # scripts
  dtype: float64                      # scripts
  n_nodes: 9                          # scripts
  graph_topology: ring                # scripts
  batch_size: 1                       # scripts
  num_epochs: 10                      # scripts
  weight_decay: 2.5e-6                # scripts: 1/N
  momentum_factor: 0                  # scripts
  lr_schedule_scheme: inverse_power   # scripts
  lr_offset: 2000                     # scripts
  compress_whole_model: true          # scripts
  compute_optimum: true               # ours: the scripts store an approximate optimum
  eval_n_points: 100                  # ours
  log_eval: true                      # ours
  eval_grad: false                    # ours

methods:
  D-PSGD: {optimizer: sgd, lr: 40000}   # scripts
  CHOCO top-k: {optimizer: parallel_choco, comm_op: compress_top_k, compress_k: 20, consensus_stepsize: 0.04, lr: 40000}  # scripts
  CHOCO random-k: {optimizer: parallel_choco, comm_op: compress_random_k, compress_k: 20, is_biased: true, consensus_stepsize: 0.01, lr: 40000}  # scripts
  CHOCO QSGD: {optimizer: parallel_choco, comm_op: quantize_qsgd, quantize_level: 4, is_biased: true, consensus_stepsize: 0.34, lr: 40000}  # scripts
  DCD random-k: {optimizer: dcd_psgd, comm_op: unbiased_random_k, compress_k: 20, lr: 4e-10}  # scripts
  DCD QSGD: {optimizer: dcd_psgd, comm_op: quantize_qsgd, quantize_level: 4, lr: 4000}        # scripts
  ECD random-k: {optimizer: ecd_psgd, comm_op: unbiased_random_k, compress_k: 20, grid: {lr: [4e-5, 0.4]}}  # scripts: sorted, shuffled
  ECD QSGD: {optimizer: ecd_psgd, comm_op: quantize_qsgd, quantize_level: 4, grid: {lr: [4e-7, 0.4]}}       # scripts: sorted, shuffled
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0, lr: 40000}  # ours

grid:
  partition_data: [random, sorted]    # scripts

seeds: [1, 2, 3, 4, 5]                # scripts
