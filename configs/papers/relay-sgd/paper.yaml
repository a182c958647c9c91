# Origins. scripts: the notebook for Figure 2 in paper-figures/ of github.com/epfml/relaysgd. ours: our own choice.
# Each lr is the one that their search found. Their gradient is half of ours, and their search prints half of its step,
# except for gossip with ζ² above 0. Nothing is random but the problem, which problem_seed draws.
version: 1

base:
  plugin: problem.py              # scripts
  data: relay_quadratics          # scripts
  arch: least_squares             # scripts
  dtype: float64                  # scripts
  true_gradient: true             # scripts
  momentum_factor: 0              # scripts
  weight_decay: 0                 # scripts
  stop_criteria: iteration        # scripts
  num_iterations: 1400            # ours: more than any of their rows
  target_metric: suboptimality    # scripts
  target_value: 5e-7              # ours: a little past their 1e-6, so as to reach the next step that they test
  eval_freq: 1                    # ours
  eval_worst: false               # scripts: they judge the average model
  eval_grad: false                # ours

methods:
  RelaySGD, path:
    optimizer: relay_sgd  # scripts
    relay_padding: true  # scripts
    graph_topology: path  # scripts
    grid:
      row:
        - {n_nodes: 6, problem_seed: 0, lr: 0.78125}  # scripts
        - {n_nodes: 6, problem_seed: 1, lr: 0.8984375}  # scripts
        - {n_nodes: 6, problem_seed: 2, lr: 0.8251953125}  # scripts
        - {n_nodes: 12, problem_seed: 0, lr: 0.83984375}  # scripts
        - {n_nodes: 12, problem_seed: 1, lr: 0.8984375}  # scripts
        - {n_nodes: 12, problem_seed: 2, lr: 0.83984375}  # scripts
        - {n_nodes: 24, problem_seed: 0, lr: 0.8984375}  # scripts
        - {n_nodes: 24, problem_seed: 1, lr: 0.869140625}  # scripts
        - {n_nodes: 24, problem_seed: 2, lr: 0.8251953125}  # scripts
        - {n_nodes: 48, problem_seed: 0, lr: 0.83984375}  # scripts
        - {n_nodes: 48, problem_seed: 1, lr: 0.89111328125}  # scripts
        - {n_nodes: 48, problem_seed: 2, lr: 0.8544921875}  # scripts
        - {n_nodes: 96, problem_seed: 0, lr: 0.869140625}  # scripts
        - {n_nodes: 96, problem_seed: 1, lr: 0.869140625}  # scripts
        - {n_nodes: 96, problem_seed: 2, lr: 0.8544921875}  # scripts
  RelaySGD, tree:
    optimizer: relay_sgd  # scripts
    relay_padding: true  # scripts
    graph_topology: relay_tree  # scripts
    grid:
      row:
        - {n_nodes: 6, problem_seed: 0, lr: 0.8984375}  # scripts
        - {n_nodes: 6, problem_seed: 1, lr: 0.8984375}  # scripts
        - {n_nodes: 6, problem_seed: 2, lr: 0.83984375}  # scripts
        - {n_nodes: 12, problem_seed: 0, lr: 0.8984375}  # scripts
        - {n_nodes: 12, problem_seed: 1, lr: 0.8984375}  # scripts
        - {n_nodes: 12, problem_seed: 2, lr: 0.8984375}  # scripts
        - {n_nodes: 24, problem_seed: 0, lr: 0.8984375}  # scripts
        - {n_nodes: 24, problem_seed: 1, lr: 0.83984375}  # scripts
        - {n_nodes: 24, problem_seed: 2, lr: 0.8984375}  # scripts
        - {n_nodes: 48, problem_seed: 0, lr: 0.83984375}  # scripts
        - {n_nodes: 48, problem_seed: 1, lr: 0.8544921875}  # scripts
        - {n_nodes: 48, problem_seed: 2, lr: 0.83984375}  # scripts
        - {n_nodes: 96, problem_seed: 0, lr: 0.869140625}  # scripts
        - {n_nodes: 96, problem_seed: 1, lr: 0.83984375}  # scripts
        - {n_nodes: 96, problem_seed: 2, lr: 0.83984375}  # scripts
  D², ring:
    optimizer: d2_w  # scripts
    graph_topology: ring  # scripts
    grid:
      row:
        - {n_nodes: 6, problem_seed: 0, lr: 0.56640625}  # scripts
        - {n_nodes: 6, problem_seed: 1, lr: 0.625}  # scripts
        - {n_nodes: 6, problem_seed: 2, lr: 0.625}  # scripts
        - {n_nodes: 12, problem_seed: 0, lr: 0.18798828125}  # scripts
        - {n_nodes: 12, problem_seed: 1, lr: 0.3125}  # scripts
        - {n_nodes: 12, problem_seed: 2, lr: 0.2099609375}  # scripts
        - {n_nodes: 24, problem_seed: 0, lr: 0.1953125}  # scripts
        - {n_nodes: 24, problem_seed: 1, lr: 0.09033203125}  # scripts
        - {n_nodes: 24, problem_seed: 2, lr: 0.1324462890625}  # scripts
        - {n_nodes: 48, problem_seed: 0, lr: 0.15625}  # scripts
        - {n_nodes: 48, problem_seed: 1, lr: 0.09765625}  # scripts
        - {n_nodes: 48, problem_seed: 2, lr: 0.0469970703125}  # scripts
        - {n_nodes: 96, problem_seed: 0, lr: 0.048828125}  # scripts
        - {n_nodes: 96, problem_seed: 1, lr: 0.048828125}  # scripts
        - {n_nodes: 96, problem_seed: 2, lr: 0.048828125}  # scripts
  gradient tracking, ring:
    optimizer: semi_atc_gt  # scripts
    graph_topology: ring  # scripts
    grid:
      row:
        - {n_nodes: 6, problem_seed: 0, lr: 0.3125}  # scripts
        - {n_nodes: 6, problem_seed: 1, lr: 0.3125}  # scripts
        - {n_nodes: 6, problem_seed: 2, lr: 0.3125}  # scripts
        - {n_nodes: 12, problem_seed: 0, lr: 0.048828125}  # scripts
        - {n_nodes: 12, problem_seed: 1, lr: 0.07080078125}  # scripts
        - {n_nodes: 12, problem_seed: 2, lr: 0.078125}  # scripts
        - {n_nodes: 24, problem_seed: 0, lr: 0.01953125}  # scripts
        - {n_nodes: 24, problem_seed: 1, lr: 0.01953125}  # scripts
        - {n_nodes: 24, problem_seed: 2, lr: 0.01953125}  # scripts
  gradient tracking, tree:
    optimizer: semi_atc_gt  # scripts
    graph_topology: relay_tree  # scripts
    grid:
      row:
        - {n_nodes: 6, problem_seed: 0, lr: 0.09765625}  # scripts
        - {n_nodes: 6, problem_seed: 1, lr: 0.13671875}  # scripts
        - {n_nodes: 6, problem_seed: 2, lr: 0.09765625}  # scripts
        - {n_nodes: 12, problem_seed: 0, lr: 0.0390625}  # scripts
        - {n_nodes: 12, problem_seed: 1, lr: 0.0390625}  # scripts
        - {n_nodes: 12, problem_seed: 2, lr: 0.0390625}  # scripts
        - {n_nodes: 24, problem_seed: 0, lr: 0.01953125}  # scripts
        - {n_nodes: 24, problem_seed: 1, lr: 0.01708984375}  # scripts
        - {n_nodes: 24, problem_seed: 2, lr: 0.009765625}  # scripts
  all-reduce:
    optimizer: sgd  # scripts
    graph_topology: complete  # scripts
    grid:
      row:
        - {n_nodes: 6, problem_seed: 0, lr: 0.78125}  # scripts
        - {n_nodes: 6, problem_seed: 1, lr: 0.78125}  # scripts
        - {n_nodes: 6, problem_seed: 2, lr: 0.78125}  # scripts
        - {n_nodes: 12, problem_seed: 0, lr: 0.78125}  # scripts
        - {n_nodes: 12, problem_seed: 1, lr: 0.78125}  # scripts
        - {n_nodes: 12, problem_seed: 2, lr: 0.78125}  # scripts
        - {n_nodes: 24, problem_seed: 0, lr: 0.78125}  # scripts
        - {n_nodes: 24, problem_seed: 1, lr: 0.78125}  # scripts
        - {n_nodes: 24, problem_seed: 2, lr: 0.78125}  # scripts
        - {n_nodes: 48, problem_seed: 0, lr: 0.78125}  # scripts
        - {n_nodes: 48, problem_seed: 1, lr: 0.78125}  # scripts
        - {n_nodes: 48, problem_seed: 2, lr: 0.78125}  # scripts
        - {n_nodes: 96, problem_seed: 0, lr: 0.78125}  # scripts
        - {n_nodes: 96, problem_seed: 1, lr: 0.78125}  # scripts
        - {n_nodes: 96, problem_seed: 2, lr: 0.78125}  # scripts
  gossip, ζ² = 0:
    <<: &gossip {optimizer: sgd, graph_topology: ring, r0: 10}  # scripts
    zeta_squared: 0  # scripts
    grid:
      row:
        - {n_nodes: 4, lr: 0.78125}  # scripts
        - {n_nodes: 6, lr: 0.78125}  # scripts
        - {n_nodes: 8, lr: 0.78125}  # scripts
        - {n_nodes: 12, lr: 0.78125}  # scripts
        - {n_nodes: 16, lr: 0.78125}  # scripts
        - {n_nodes: 24, lr: 0.78125}  # scripts
        - {n_nodes: 32, lr: 0.78125}  # scripts
        - {n_nodes: 48, lr: 0.78125}  # scripts
        - {n_nodes: 64, lr: 0.78125}  # scripts
  gossip, ζ² = 0.01:
    <<: *gossip  # scripts
    zeta_squared: 0.01  # scripts
    target_value: null  # scripts: until the gap settles
    grid:
      row:
        - {n_nodes: 4, lr: 0.115966796875}  # scripts
        - {n_nodes: 6, lr: 0.02899169921875}  # scripts
        - {n_nodes: 8, lr: 0.01678466796875}  # scripts
        - {n_nodes: 12, lr: 0.01068115234375}  # scripts
        - {n_nodes: 16, lr: 0.01678466796875}  # scripts
        - {n_nodes: 24, lr: 0.008392333984375}  # scripts
        - {n_nodes: 32, lr: 0.0335693359375}  # scripts
        - {n_nodes: 48, lr: 0.006866455078125}  # scripts
        - {n_nodes: 64, lr: 0.0091552734375}  # scripts
  gossip, ζ² = 0.1:
    <<: *gossip  # scripts
    zeta_squared: 0.1  # scripts
    target_value: null  # scripts: until the gap settles
    grid:
      row:
        - {n_nodes: 4, lr: 0.03509521484375}  # scripts
        - {n_nodes: 6, lr: 0.0087738037109375}  # scripts

seeds: [1]                        # ours
