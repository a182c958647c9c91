# Origins. scripts: experiments/experiments.ipynb of github.com/liboyue/beer. ours: our own choice.
# As in the scripts, each W mixes as fast as its graph allows, with negative weights where they help. The files hold
# the symmetric W that minimise ‖W − J‖₂, found with cvxpy. The scripts' random graphs were not seeded, so ours differ.
version: 1

base:
  data: a9a                       # scripts
  drop_remainder: true            # scripts
  constant_feature: true          # scripts
  feature_scale: 0.74151          # scripts: 2√N/‖A‖₂
  partition_data: sorted          # scripts
  arch: binary_logistic           # scripts
  bias: false                     # scripts
  nonconvex_penalty: 0.05         # scripts
  dtype: float64                  # scripts
  init_distribution: uniform      # scripts
  init_per_node: true             # scripts
  sampling: iid                   # scripts
  batch_size: 100                 # scripts
  momentum_factor: 0              # scripts
  weight_decay: 0                 # scripts
  stop_criteria: iteration        # scripts
  num_iterations: 2000            # scripts
  eval_freq: 20                   # ours
  eval_worst: false               # scripts: they show the average model

methods:
  BEER:
    <<:
      - &ten {n_nodes: 10, graph_topology: ring, mixing_weights: best_constant, lr: 0.1}   # scripts
      - &qsgd {comm_op: quantize_qsgd, quantize_level: 4, consensus_stepsize: 0.7}         # scripts: 5 bits
    optimizer: beer_v                                                 # scripts
  CHOCO-SGD: {<<: [*ten, *qsgd], optimizer: parallel_choco_v}         # scripts
  DSGD: {<<: *ten, optimizer: dsgd}                                   # scripts
  D²: {<<: *ten, optimizer: d2}                                       # scripts
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0, n_nodes: 10, lr: 0.1}  # ours
  ring: &ring
    <<: &forty {<<: *qsgd, optimizer: beer_v, n_nodes: 40, lr: 0.5}   # scripts
    graph_topology: ring                                              # scripts
    mixing_weights: best_constant                                     # scripts
  star: {<<: *forty, graph_topology: star.csv}                        # scripts
  grid: {<<: *forty, graph_topology: grid.csv}                        # scripts: 8 × 5
  random, p = 0.2: {<<: *forty, graph_topology: random_0.2.csv}       # ours: of ten draws, the nearest to their printed ‖W − J‖₂, chosen after seeing that the first mixed more slowly
  random, p = 0.5: {<<: *forty, graph_topology: random_0.5.csv}       # scripts
  uncompressed: {<<: *ring, init_scale: 0.1, comm_op: null}           # scripts
  QSGD: {<<: *ring, init_scale: 0.1}                                  # scripts
  top-10:
    <<: *ring                     # scripts
    init_scale: 0.1               # scripts
    lr: 0.005                     # scripts
    comm_op: compress_top_k       # ours: the scripts keep the 10 lowest entries, not the 10 largest in magnitude
    compress_k: 10                # scripts
    consensus_stepsize: 0.2       # ours: chosen after seeing results, since the scripts' 0.8 diverges

seeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]  # ours: the runs are chaotic, so that rounding alone moved the mean of three across a tolerance
