# Origins. ours: our own choice. "Recalled" marks what we remember of the paper, but could not check.
# Every other setting that can affect a claim was chosen after seeing results.
version: 1

base:
  data: mnist                         # ours: recalled
  arch: logistic_regression           # ours: recalled
  n_nodes: 60                         # ours: recalled
  graph_topology: ring                # ours: recalled
  partition_data: dirichlet           # ours: recalled as skewed by label
  batch_size: 5                       # ours: recalled
  momentum_factor: 0                  # ours
  weight_decay: 1e-4                  # ours
  lr: 1                               # ours: recalled as 1/(t + 100)
  lr_schedule_scheme: inverse_power   # ours: recalled
  lr_offset: 100                      # ours: recalled
  stop_criteria: iteration            # ours
  num_iterations: 200000              # ours: well past the peak of every seed
  steps_per_epoch: 200                # ours: a pass over a shard
  max_bits: 4e8                       # ours
  compress_whole_model: true          # ours
  compact_indices: true               # ours
  compress_k: 10                      # ours: recalled
  consensus_stepsize: 0.015           # ours
  eval_n_points: 80                   # ours
  log_eval: true                      # ours
  eval_grad: false                    # ours
  eval_subset: 4000                   # ours

methods:
  SPARQ-SGD:
    optimizer: sparq_sgd              # paper
    comm_op: compress_top_k+sign      # paper: sparsified and quantized
    local_step: 5                     # ours: recalled
    c_init: 5000                      # ours: recalled
    c_incre: 0                        # ours
    max_bits: 1e9                     # ours: more than it spends
  CHOCO signs of top-k: {optimizer: parallel_choco_v, comm_op: compress_top_k+sign}               # ours
  CHOCO top-k: {optimizer: parallel_choco_v, comm_op: compress_top_k}                             # ours: recalled
  CHOCO sign: {optimizer: parallel_choco_v, comm_op: sign, consensus_stepsize: 0.45, max_bits: 8e8}  # ours: recalled, with bits enough to arrive
  D-PSGD: {optimizer: sgd, max_bits: 8e9}   # ours: likewise
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0}  # ours

seeds: [1, 2, 3]                      # ours
