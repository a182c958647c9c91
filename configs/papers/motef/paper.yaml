# Origins. scripts: experiments.ipynb and synthetic/experiments/node.py of github.com/mlolab/MoTEF. ours: our own choice.
# The problem on a9a is that of the recipe beer. Their λ is momentum_beta.
version: 1

base:
  plugin: problem.py              # scripts
  data: a9a                       # scripts
  dtype: float64                  # scripts
  graph_topology: ring            # scripts
  momentum_factor: 0              # scripts
  weight_decay: 0                 # scripts
  initial_batch_num: 100          # scripts: a whole pass
  stop_criteria: iteration        # scripts
  num_iterations: 6100            # scripts: 6,000, and here a little more to reach a point of their plot
  eval_freq: 50                   # ours

methods:
  MoTEF:
    <<:
      - &logistic
        drop_remainder: true            # scripts
        constant_feature: true          # scripts
        feature_scale: 0.74151          # scripts
        partition_data: sorted          # scripts
        arch: binary_logistic           # scripts
        bias: false                     # scripts
        nonconvex_penalty: 0.05         # scripts
        init_distribution: uniform      # scripts
        init_per_node: true             # scripts
        sampling: iid                   # scripts
        mixing_weights: best_constant   # scripts
        n_nodes: 100                    # scripts
        batch_size: 5                   # scripts
        eval_worst: false               # scripts: they show the average model
      - &qsgd {comm_op: quantize_qsgd, quantize_level: 4, consensus_stepsize: 0.9, lr: 0.1}   # scripts
      - &motef {optimizer: motef, momentum_beta: 0.001}                                       # scripts
  BEER: {<<: [*logistic, *qsgd], optimizer: beer_v}                   # scripts
  CHOCO-SGD: {<<: [*logistic, *qsgd], optimizer: parallel_choco_v}    # scripts
  DSGD: {<<: *logistic, optimizer: dsgd, lr: 0.01}                    # scripts
  D²: {<<: *logistic, optimizer: d2, lr: 0.01}                        # scripts
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0, <<: *logistic, lr: 0.01}  # ours
  MoTEF, 40 nodes: {<<: [*logistic, *qsgd, *motef], n_nodes: 40, batch_size: 100}  # ours: inferred from their plot, after seeing results
  MoTEF, λ = 0.005: &quadratics
    data: motef_quadratics        # scripts
    arch: near_the_optimum        # scripts
    true_gradient: true           # scripts
    gradient_noise: 2.236068      # scripts: 10/√20
    optimizer: motef              # scripts
    comm_op: compress_top_k       # scripts
    compress_k: 2                 # scripts
    lr: 5e-4                      # scripts
    consensus_stepsize: 0.1       # scripts
    momentum_beta: 0.005          # scripts
    num_iterations: 10000         # scripts
    eval_squares: true            # scripts
    grid: {n_nodes: [2, 4, 8, 16]}    # scripts
  MoTEF, λ = 1: {<<: *quadratics, momentum_beta: 1}   # scripts

seeds: [1, 2, 3]                  # ours
