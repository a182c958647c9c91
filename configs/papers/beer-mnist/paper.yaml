# Origins. scripts: experiments/experiments.ipynb of github.com/liboyue/beer. ours: our own choice.
version: 1

base:
  data: mnist                     # scripts
  raw_pixels: true                # scripts
  partition_data: sorted          # scripts
  arch: feedforward               # scripts
  feedforward_width: 32           # scripts
  init_distribution: normal       # scripts
  init_scale: 0.1                 # scripts
  init_per_node: true             # scripts
  n_nodes: 10                     # scripts
  graph_topology: ring            # scripts
  mixing_weights: best_constant   # scripts
  sampling: iid                   # scripts
  batch_size: 100                 # scripts
  lr: 0.1                         # scripts
  momentum_factor: 0              # scripts
  weight_decay: 0                 # scripts
  compress_whole_model: true      # scripts
  stop_criteria: iteration        # scripts
  num_iterations: 2000            # scripts
  eval_freq: 100                  # ours
  eval_worst: false               # scripts: they show the average model

methods:
  BEER: &beer {optimizer: beer_v, comm_op: quantize_qsgd, quantize_level: 19, consensus_stepsize: 0.6}  # scripts: 20 bits
  CHOCO-SGD: {<<: *beer, optimizer: parallel_choco_v}   # scripts
  DSGD: dsgd                      # scripts
  D²: d2                          # scripts
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0}  # ours

seeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]  # ours: the runs are chaotic, so that rounding alone moved the mean of three across a tolerance
