# Origins. ours: our own choice. "Recalled" marks what we remember of the paper, but could not check.
# Every other setting that can affect a claim was chosen after seeing results.
version: 1

base:
  plugin: problem.py          # ours
  data: small_fashion         # ours: recalled as CIFAR-10
  arch: feedforward           # ours: recalled as LeNet
  n_nodes: 8                  # ours: recalled
  graph_topology: slack_ring  # ours: recalled
  partition_data: sorted      # ours: recalled
  batch_size: 16              # ours
  momentum_factor: 0          # ours
  weight_decay: 1e-4          # ours
  stop_criteria: iteration    # ours
  num_iterations: 800         # ours
  eval_n_points: 16           # ours
  eval_grad: false            # ours

methods:
  DeTAG: {optimizer: detag, gossip_rounds: 2, oracle_budget: 1}   # ours: that gradients are summed is recalled
  D² by W: d2_w               # ours: recalled
  D²: d2                      # ours
  gradient tracking: gnsd     # ours: recalled
  D-PSGD: sgd                 # paper
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0}  # ours

grid:
  kappa: [0.1, 1]             # ours
  lr: [0.12, 0.2, 0.4]        # ours

seeds: [1, 2, 3]              # ours
