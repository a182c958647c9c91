# Origins. scripts: docom_experiments.ipynb of github.com/OscarYau525/docom. ours: our own choice.
version: 1

base:
  plugin: problem.py            # scripts
  data: leaf_tasks              # scripts
  arch: leaf_classifier         # scripts
  n_nodes: 25                   # scripts
  graph_topology: ring          # scripts
  sampling: iid                 # scripts
  batch_size: 100               # scripts
  lr: 0.01                      # scripts
  momentum_factor: 0            # scripts
  weight_decay: 1e-4            # scripts
  compress_whole_model: true    # scripts
  stop_criteria: iteration      # scripts
  num_iterations: 10000         # scripts
  eval_n_points: 50             # ours
  eval_grad: false              # ours

methods:
  BEER top-5%: {optimizer: beer_v, comm_op: compress_top_k, compress_k: 250, consensus_stepsize: 0.16}                # scripts
  BEER QSGD: {optimizer: beer_v, comm_op: quantize_qsgd, quantize_level: 4, is_biased: true, consensus_stepsize: 0.5} # scripts
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0}  # ours

seeds: [1]                      # scripts
