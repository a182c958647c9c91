# All-reduce, a parameter server and compressed gossip on both recommenders, by quality against bits.
#   pcode sweep configs/recommenders.yaml --out runs/recommenders
base:
  data: ratings
  n_nodes: 4
  partition_data: sorted
  local_optimizer: adam
  batch_size: 256
  lr: 0.005
  weight_decay: 0
  ranking_k: [10, 20]
  num_epochs: 5
  eval_n_points: 5
  scoring: quick
  eval_grad: false
  eval_worst: false
methods:
  All-reduce: {optimizer: all_reduce}
  Parameter server: {optimizer: parameter_server, ps_mode: async}
  CHOCO top-10%:
    optimizer: parallel_choco_v
    graph_topology: ring
    comm_op: compress_top_k
    compress_ratio: 0.9
    consensus_stepsize: 0.4
grid:
  arch: [ngcf, sequence_dnn]
