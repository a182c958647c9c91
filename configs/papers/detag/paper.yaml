# Origins. paper: its abstract. ours: our own choice. "Recalled" marks what we remember of the paper, but could not check.
version: 1

base:
  data: cifar10         # ours: recalled
  arch: lenet           # ours: recalled
  n_nodes: 8            # ours: recalled
  batch_size: 32        # ours
  num_epochs: 100       # ours
  momentum_factor: 0    # ours
  weight_decay: 1e-4    # ours
  eval_n_points: 25     # ours
  scoring: quick        # ours
  eval_grad: false      # ours

methods:
  D-PSGD: {optimizer: sgd}                # paper
  D²: {optimizer: d2}                     # ours: recalled
  gradient tracking: {optimizer: gnsd}    # ours: recalled
  DeTAG: {optimizer: detag, grid: {gossip_rounds: [2, 4]}}    # paper; the rounds: ours

grid:
  partition_data: [random, dirichlet, sorted]   # paper: shuffled and unshuffled; the step between: ours
  graph_topology: [exponential, ring]           # ours: the ring is recalled
  lr: [0.01, 0.03, 0.1, 0.3]                    # ours

seeds: [1, 2, 3]        # ours
