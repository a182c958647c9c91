# Origins. ours: our own choice. "Recalled" marks what we remember of the paper, but could not check.
# Every other setting that can affect a claim was chosen after seeing results.
version: 1

base:
  plugin: problem.py            # ours
  data: unit_vectors            # ours: recalled as rows of epsilon
  data_dim: 2000                # ours: recalled
  arch: averaging               # ours: a node starts at its vector
  n_nodes: 25                   # ours: recalled
  graph_topology: ring          # ours: recalled
  dtype: float64                # ours
  lr: 0                         # ours: gossip alone
  weight_decay: 0               # ours
  true_gradient: true           # ours
  stop_criteria: iteration      # ours
  num_iterations: 3000          # ours
  eval_n_points: 150            # ours
  eval_grad: false              # ours
  eval_squares: true            # ours: recalled

methods:
  exact: {optimizer: dsgd}      # ours: recalled
  CHOCO QSGD: {optimizer: parallel_choco, comm_op: quantize_qsgd, quantize_level: 8, is_biased: true, consensus_stepsize: 1}  # ours: recalled
  CHOCO top-k: {optimizer: parallel_choco, comm_op: compress_top_k, compress_k: 20, consensus_stepsize: 0.046}  # ours: recalled
  CHOCO random-k: {optimizer: parallel_choco, comm_op: compress_random_k, compress_k: 20, is_biased: true, consensus_stepsize: 0.011}  # ours: recalled
  naive QSGD: {optimizer: dsgd, comm_op: quantize_qsgd, quantize_level: 8}        # ours: recalled
  naive random-k: {optimizer: dsgd, comm_op: unbiased_random_k, compress_k: 20}   # ours: recalled

seeds: [1, 2, 3]    # ours
