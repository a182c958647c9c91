# Origins. scripts: exps/figure{2,3,4}_exp.sh in the first release of github.com/OscarYau525/FSPDA. ours: our own choice.
version: 1

base:
  data: mnist                 # scripts
  arch: feedforward           # scripts
  n_nodes: 10                 # scripts
  graph_topology: complete    # scripts
  partition_data: random      # scripts
  batch_size: 256             # scripts
  weight_decay: 1e-4          # scripts
  momentum_factor: 0.9        # scripts: left at its default
  lr: 1e-4                    # scripts
  const_lr: true              # scripts
  stop_criteria: iteration    # scripts
  num_iterations: 10000000    # scripts
  eval_n_points: 500          # scripts
  scoring: quick              # ours
  eval_grad: false            # ours
  optimizer: fspda            # scripts
  beta: 1                     # scripts
  gamma: 1                    # scripts
  eta: 1e-6                   # scripts

methods:
  # Figure 3. k is 0.01% of the entries.
  1 link, k: {one_edge: true, compress_ratio: 0.9999}             # scripts
  10 links, k: {edge_fraction: 0.2222, compress_ratio: 0.9999}    # scripts
  45 links, k: {edge_fraction: 1, compress_ratio: 0.9999}         # scripts
  1 link, 10·k: {one_edge: true, compress_ratio: 0.999}           # scripts
  1 link, 100·k: &one_link {one_edge: true, compress_ratio: 0.99} # scripts
  # Figure 4.
  complete: *one_link                                             # scripts
  random graph: {<<: *one_link, graph_topology: random, er_p: 0.5}  # scripts
  ring: {<<: *one_link, graph_topology: ring}                     # scripts
  # Figure 2.
  FSPDA:
    <<: *one_link                                                 # scripts
    grid: {split: [{partition_data: random, eta: 1e-5}, {partition_data: sorted, eta: 1e-4}]}   # scripts
  CHOCO-SGD:
    optimizer: parallel_choco_v   # scripts
    node_fraction: 0.1            # scripts
    comm_op: compress_random_k    # scripts
    compress_ratio: 0.99          # scripts
    is_biased: true               # scripts
    consensus_stepsize: 0.001     # scripts
    grid: &splits {partition_data: [random, sorted]}  # scripts
  Swarm-SGD: {optimizer: swarm_sgd, lr: 5e-5, quantize_level: 256, side_length: 1e-4, num_iterations: 1000000, grid: *splits}  # scripts

seeds: [1]                    # scripts
