# Origins. scripts: github.com/IgorSokoloff/ef21_experiments_source_code, with the multiples of its poster. ours: our own choice.
# Each step is that multiple of the theory's 1/(L + L̃r/(1 − r)), where r = √(1 − k/d).
version: 1

base:
  arch: binary_logistic           # scripts
  bias: false                     # scripts
  nonconvex_penalty: 0.1          # scripts
  dtype: float64                  # scripts
  init_distribution: normal       # scripts
  n_nodes: 20                     # scripts
  partition_data: in_order        # scripts
  true_gradient: true             # scripts
  momentum_factor: 0              # scripts
  weight_decay: 0                 # scripts
  optimizer: ef21                 # scripts
  comm_op: compress_top_k         # scripts
  stop_criteria: iteration        # scripts
  num_iterations: 5000            # ours
  target_metric: train_grad_norm  # scripts
  target_value: 3.162e-4          # scripts: a square of 1e-7
  eval_freq: 10                   # ours
  eval_worst: false               # ours: all nodes hold one model

methods:
  EF21:
    grid:
      set:
        - {data: phishing, compress_k: 1, lr: 0.32258}    # scripts: 16 times
        - {data: mushrooms, compress_k: 2, lr: 2.63388}   # scripts: 1,024 times
        - {data: a9a, compress_k: 4, lr: 0.59178}         # scripts: 64 times
        - {data: w8a_train, compress_k: 1, lr: 0.10509}   # scripts: 64 times

seeds: [1, 2, 3, 4, 5]            # ours: theirs is one start, which was not seeded
