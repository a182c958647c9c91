# All that differs from paper.yaml is our choice, and was fixed before the first run.
version: 1
extends: paper.yaml

base: {data: mnist, arch: feedforward, feedforward_width: 32, num_epochs: 32, eval_n_points: 16, eval_subset: 2000}

methods:
  centralized: {optimizer: sgd, graph_topology: complete, grid: &sizes {n_nodes: [4, 16, 36, 64]}}
  D-PSGD ring: {optimizer: sgd, graph_topology: ring, grid: *sizes}
  D-PSGD torus: {optimizer: sgd, graph_topology: torus, grid: *sizes}
  CHOCO ring:
    <<: &choco {optimizer: parallel_choco, comm_op: sign, consensus_stepsize: 0.45}
    graph_topology: ring
    grid: *sizes
  CHOCO torus: {<<: *choco, graph_topology: torus, grid: *sizes}
  D-PSGD social: &social
    optimizer: sgd
    graph_topology: social
    n_nodes: 32
    lr_schedule_scheme: custom_multistep
    lr_change_epochs: 16,24
  centralized, 32 nodes: {<<: *social, graph_topology: complete}
  CHOCO social: {<<: [*choco, *social], consensus_stepsize: 0.5}
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0, grid: *sizes}
  no communication, 32 nodes: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0, <<: *social}
