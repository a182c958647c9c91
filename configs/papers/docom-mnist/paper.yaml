# Origins. scripts: exps/feedforward-mnist.sh of github.com/OscarYau525/docom. ours: our own choice.
version: 1

base:
  data: mnist                 # scripts
  arch: feedforward           # scripts
  n_nodes: 10                 # scripts
  graph_topology: ring        # scripts
  partition_data: sorted      # scripts
  batch_size: 16              # scripts
  lr: 0.01                    # scripts
  weight_decay: 1e-4          # scripts
  momentum_factor: 0.9        # scripts: left at its default
  stop_criteria: iteration    # scripts
  num_iterations: 1000        # scripts
  eval_n_points: 30           # ours
  scoring: quick              # ours
  eval_grad: false            # ours

methods:
  BEER: &beer {optimizer: beer_v, comm_op: compress_top_k, compress_ratio: 0.95, consensus_stepsize: 0.2}  # scripts
  DoCoM: {<<: *beer, optimizer: docom_v, momentum_beta: 0.01, initial_batch_num: 6000}                     # scripts
  CHOCO-SGD:
    optimizer: parallel_choco_v   # scripts
    comm_op: compress_top_k       # scripts
    compress_ratio: 0.9           # scripts
    consensus_stepsize: 0.3       # scripts
    batch_size: 256               # scripts
    num_iterations: 3000          # scripts
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0}  # ours

seeds: [1, 2, 3]              # ours
