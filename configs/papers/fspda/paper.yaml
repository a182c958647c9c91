# Origins. scripts: exps/figure{2,3,4}_exp.sh in the first release of github.com/OscarYau525/FSPDA. ours: our own choice.
# The scripts take 10 million steps, which would be days for each curve. To fit half an hour in all, ours are larger and
# denser, and were chosen after seeing results on digits. Each comment gives the scripts' value.
version: 1

base:
  data: mnist                 # scripts
  arch: feedforward           # scripts
  n_nodes: 10                 # scripts
  graph_topology: complete    # scripts
  partition_data: random      # scripts
  batch_size: 32              # ours: 256
  weight_decay: 1e-4          # scripts
  momentum_factor: 0          # ours: 0.9
  lr: 0.1                     # ours: 1e-4, and 5e-5 for Swarm-SGD
  const_lr: true              # scripts
  stop_criteria: iteration    # scripts
  num_iterations: 3000        # ours: 10,000,000, and 1,000,000 for Swarm-SGD
  eval_n_points: 20           # ours: 500
  scoring: quick              # ours
  eval_grad: false            # ours
  optimizer: fspda            # scripts
  beta: 1                     # scripts
  gamma: 1                    # scripts
  eta: 1e-4                   # ours: 1e-6

methods:
  # Figure 3. k is 1% of the entries, and in the scripts 0.01%.
  1 link, k: {one_edge: true, compress_ratio: 0.99}               # scripts
  10 links, k: {edge_fraction: 0.2222, compress_ratio: 0.99}      # scripts
  45 links, k: {edge_fraction: 1, compress_ratio: 0.99}           # scripts
  1 link, 10·k: {one_edge: true, compress_ratio: 0.9}             # scripts
  1 link, 100·k: &one_link {one_edge: true, compress_ratio: 0}    # scripts
  # Figure 4.
  complete: *one_link                                             # scripts
  random graph: {<<: *one_link, graph_topology: random, er_p: 0.5}  # scripts
  ring: {<<: *one_link, graph_topology: ring}                     # scripts
  # Figure 2.
  FSPDA:
    one_edge: true                # scripts
    compress_ratio: 0.7           # ours: 0.99
    grid: {<<: &splits {partition_data: [random, sorted]}, eta: [0.001, 0.004]}   # ours: eta is 1e-5 shuffled, and 1e-4 sorted
  CHOCO-SGD:
    optimizer: parallel_choco_v   # scripts
    node_fraction: 0.1            # scripts
    comm_op: compress_random_k    # scripts
    compress_ratio: 0.7           # ours: 0.99
    is_biased: true               # scripts
    grid: {<<: *splits, consensus_stepsize: [0.01, 0.03]}   # ours: 0.001
  Swarm-SGD: {optimizer: swarm_sgd, quantize_level: 256, grid: {<<: *splits, side_length: [0.003, 0.01]}}  # ours: side_length is 1e-4
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0, grid: *splits}  # ours

seeds: [1, 2, 3]              # ours: one
