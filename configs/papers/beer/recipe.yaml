title: "BEER: non-convex logistic regression on sorted a9a, by method, graph and compressor"
source: Zhao, Li, Li, Richtárik and Chi, NeurIPS 2022. The claims are our reading of the plots in the authors' notebook.
stand_in:
  quick: digits 5 to 9 against 0 to 4 for 600 steps, in place of a9a for 2,000.
caveat: Our QSGD has 15 levels in place of 16, and our random graphs are other draws.
per: n_nodes
tuned_by: train_objective
columns: [train_grad_norm, test_top1, bits_transmitted]

published:
  - &norm
    source: It is read off the plots in the authors' notebook.
    metric: train_grad_norm
    within: 0.01
    values: {BEER: 0, D²: 0, DSGD: 0.045, CHOCO-SGD: 0.05, uncompressed: 0.05, QSGD: 0.047}
  - <<: *norm
    within: 0.015
    values: {ring: 0.05, star: 0.015, grid: 0.145, "random, p = 0.2": 0.045, "random, p = 0.5": 0}
  - &accuracy
    <<: *norm
    metric: test_top1
    within: 0.3
    values: {BEER: 79.0, D²: 79.0, DSGD: 77.1, CHOCO-SGD: 76.9}
  - {<<: *accuracy, within: 0.5, values: {star: 79.0, grid: 79.3, "random, p = 0.2": 78.6, "random, p = 0.5": 79.0}}
  # On a ring of 40 the accuracy wanders from step to step.
  - {<<: *accuracy, within: 2, values: {ring: 82.5, uncompressed: 82.3, QSGD: 82.0}}
  # Their top-10 is another operator.
  - {<<: *norm, within: null, values: {top-10: 0.045}}
  - {<<: *accuracy, within: null, values: {top-10: 81.0}}

figures:
  beer-methods:
    title: Four methods on a ring of 10
    method: [BEER, CHOCO-SGD, DSGD, D², no communication]
    <<: &panels {x: iteration, y: [train_grad_norm, test_top1], yscale: linear}
  beer-graphs:
    title: BEER on five graphs of 40 nodes
    method: [ring, star, grid, "random, p = 0.2", "random, p = 0.5"]
    <<: *panels
  beer-compressors: {title: BEER on a ring of 40, method: [uncompressed, QSGD, top-10], <<: *panels}

claims:
  - says: On sorted data, BEER ends with at most half the gradient norm of CHOCO-SGD and DSGD.
    method: BEER
    metric: train_grad_norm
    than: {method: [CHOCO-SGD, DSGD]}
    ratio_at_most: 0.5
  - says: Though it compresses, it ends at most half a point of accuracy behind D².
    method: BEER
    metric: test_top1
    than: {method: D²}
    behind_at_most: 0.5
  - says: On the dense random graph it ends with at most half its gradient norm on the ring and the grid.
    method: ["random, p = 0.5"]
    metric: train_grad_norm
    than: {method: [ring, grid]}
    ratio_at_most: 0.5
