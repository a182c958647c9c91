# Origins. paper: section 6 of arXiv 1907.09356, as submitted to ICLR. ours: our own choice.
# scripts: the CIFAR-10 examples of github.com/epfml/ChocoSGD.
version: 1

base:
  data: cifar10             # paper
  arch: resnet8             # paper
  partition_data: random    # paper: split once, and never reshuffled
  num_epochs: 300           # paper
  batch_size: 32            # ours
  momentum_factor: 0.9      # scripts
  use_nesterov: true        # scripts
  weight_decay: 1e-4        # scripts
  eval_n_points: 40         # ours
  log_eval: true            # ours
  scoring: quick            # ours
  eval_grad: false          # ours

methods:
  centralized: {optimizer: sgd, graph_topology: complete, grid: &sizes {n_nodes: [4, 16, 36, 64]}}  # paper; by all-reduce: ours
  D-PSGD ring: {optimizer: sgd, graph_topology: ring, grid: *sizes}     # paper
  D-PSGD torus: {optimizer: sgd, graph_topology: torus, grid: *sizes}   # paper
  CHOCO ring:
    <<: &choco {optimizer: parallel_choco, comm_op: sign}               # paper
    graph_topology: ring                                                # paper
    grid: &tuned {<<: *sizes, consensus_stepsize: [0.2, 0.45]}          # ours: the paper tunes it, and the scripts have 0.45
  CHOCO torus: {<<: *choco, graph_topology: torus, grid: *tuned}        # paper
  centralized, 32 nodes:
    <<: &social
      arch: resnet20                          # paper
      n_nodes: 32                             # paper
      graph_topology: social                  # paper
      lr_schedule_scheme: custom_multistep    # scripts
      lr_change_epochs: 150,225               # scripts
    optimizer: sgd                            # paper
    graph_topology: complete                  # paper; by all-reduce: ours
  D-PSGD social: {<<: *social, optimizer: sgd}                          # paper
  CHOCO social: {<<: [*social, *choco], consensus_stepsize: 0.5}        # paper; γ: scripts
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0, grid: *sizes}  # ours
  no communication, 32 nodes: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0, <<: *social}  # ours

grid:
  lr: [0.03, 0.1, 0.3]      # ours: the paper tunes it, and keeps it constant on rings and tori

seeds: [1, 2, 3]            # ours
