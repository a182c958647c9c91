title: "RelaySGD: steps to solve random quadratics, by the number of nodes"
source: Vogels et al., NeurIPS 2021, Figure 2. The claims are our reading of the authors' notebook.
per: [n_nodes, problem_seed]
tuned_by: train_objective
derive: problem.py
columns: [counted_steps]

published:
  - source: It is printed in the authors' notebook.
    metric: counted_steps
    within: 0
    values:
      RelaySGD, path:
        6: {0: 23, 1: 21, 2: 22}
        12: {0: 38, 1: 37, 2: 39}
        24: {0: 69, 1: 65, 2: 70}
        48: {0: 127, 1: 122, 2: 129}
        96: {0: 238, 1: 238, 2: 245}
      RelaySGD, tree:
        6: {0: 15, 1: 15, 2: 15}
        12: {0: 20, 1: 20, 2: 21}
        24: {0: 27, 1: 26, 2: 27}
        48: {0: 33, 1: 33, 2: 32}
        96: {0: 34, 1: 35, 2: 35}
      D², ring:
        6: {0: 19, 1: 19, 2: 19}
        12: {0: 46, 1: 36, 2: 45}
        24: {0: 57, 1: 110, 2: 71}
        48: {0: 146, 1: 103, 2: 216}
        96: {0: 195, 1: 205, 2: 193}
      gradient tracking, ring:
        6: {0: 51, 1: 49, 2: 47}
        12: {0: 211, 1: 197, 2: 201}
        24: {0: 575, 1: 730, 2: 701}
      gradient tracking, tree:
        6: {0: 168, 1: 130, 2: 144}
        12: {0: 375, 1: 387, 2: 402}
        24: {0: 890, 1: 881, 2: 907}
      all-reduce:
        6: {0: 9, 1: 9, 2: 9}
        12: {0: 7, 1: 8, 2: 7}
        24: {0: 7, 1: 6, 2: 6}
        48: {0: 6, 1: 7, 2: 6}
        96: {0: 6, 1: 6, 2: 5}
      gossip, ζ² = 0: {4: 9, 6: 9, 8: 8, 12: 9, 16: 8, 24: 8, 32: 8, 48: 9, 64: 9}
      gossip, ζ² = 0.01: {4: 87, 6: 340, 8: 553, 12: 925, 16: 610, 24: 1095, 32: 296, 48: 1336, 64: 1002}
      gossip, ζ² = 0.1: {4: 296, 6: 1128}

figures:
  relay-sgd:
    title: Steps until the gap is below 1e-6, on three draws of the problem
    method: ["RelaySGD, path", "RelaySGD, tree", "D², ring", "gradient tracking, ring", "gradient tracking, tree", all-reduce]
    facet: problem_seed
    <<: &steps {kind: finals, x: n_nodes, y: counted_steps, xscale: log, yscale: log}
  relay-sgd-gossip:
    title: Plain gossip on a ring, by the heterogeneity ζ² of the data
    method: ["gossip, ζ² = 0", "gossip, ζ² = 0.01", "gossip, ζ² = 0.1"]
    <<: *steps

claims:
  - says: On a tree, 16 times the nodes cost RelaySGD at most 2.5 times the steps.
    method: ["RelaySGD, tree"]
    where: {n_nodes: 96}
    metric: counted_steps
    than: {where: {n_nodes: 6}}
    ratio_at_most: 2.5
  - says: At every size, RelaySGD on a tree takes fewer steps than D² on a ring.
    method: ["RelaySGD, tree"]
    metric: counted_steps
    than: {method: ["D², ring"]}
    ratio_at_most: 1
