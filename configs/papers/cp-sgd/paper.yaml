# Origins. ours: our own choice. "Recalled" marks what we remember of the paper, but could not check.
# Every other setting that can affect a claim was chosen after seeing results.
version: 1

base:
  plugin: problem.py          # ours
  data: coin_tosses           # ours: the sizes are recalled
  arch: binary_logistic       # ours: recalled
  bias: false                 # ours
  nonconvex_penalty: 0.001    # ours: recalled
  n_nodes: 6                  # ours: recalled
  graph_topology: ring        # ours
  init_distribution: uniform  # ours
  init_per_node: true         # ours
  dtype: float64              # ours
  true_gradient: true         # ours
  gradient_noise: 0           # ours
  lr: 0.05                    # ours: recalled
  momentum_factor: 0          # ours
  weight_decay: 0             # ours
  stop_criteria: iteration    # ours
  num_iterations: 1500        # ours
  eval_n_points: 60           # ours
  eval_squares: true          # ours

methods:
  CP-SGD:
    <<:
      - &cp {optimizer: cp_sgd, gamma: 4, omega: 0.5, alpha: 0.2}   # ours: recalled
      - &top_2 {comm_op: compress_top_k, compress_k: 2}             # ours: recalled
    grid: &noise {gradient_noise: [0, 0.07]}                        # ours
  DSGD: {optimizer: dsgd, grid: *noise}                             # ours: recalled
  CHOCO-SGD: {<<: *top_2, optimizer: parallel_choco_v, consensus_stepsize: 0.2, grid: *noise}   # ours: recalled
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0, grid: *noise}  # ours
  uncompressed: *cp                                                 # ours
  random-25%: {<<: *cp, comm_op: compress_random_k, compress_ratio: 0.75, is_biased: true}      # ours
  sign: {<<: *cp, comm_op: sign}                                    # ours
  4-bit QSGD: {<<: *cp, comm_op: quantize_qsgd, quantize_level: 4, is_biased: true}             # ours
  CP-SGD by size: {<<: [*cp, *top_2], gradient_noise: 0.07, grid: &sizes {n_nodes: [2, 8, 32]}} # ours
  all-reduce: {optimizer: sgd, graph_topology: complete, init_per_node: false, gradient_noise: 0.07, grid: *sizes}  # ours

seeds: [1, 2, 3]              # ours
