title: "BEER: a network of 32 hidden units on sorted MNIST, against CHOCO-SGD, DSGD and D²"
source: Zhao, Li, Li, Richtárik and Chi, NeurIPS 2022. The claims are our reading of the plots in the authors' notebook.
stand_in:
  quick: 8 × 8 digits for 600 steps, in place of MNIST for 2,000.
caveat: We compute in float32.
tuned_by: train_objective
columns: [test_top1, train_grad_norm, bits_transmitted]

published:
  - &accuracy
    source: It is read off a plot in the authors' notebook. A range is the band in which a curve swings at its end.
    metric: test_top1
    within: 1
    values: {BEER: 90.3, D²: 92.5}
  - {<<: *accuracy, within: 0, values: {DSGD: [88, 90.5], CHOCO-SGD: [77, 85]}}
  - {<<: *accuracy, metric: train_grad_norm, within: 0.05, values: {BEER: 0.2, D²: 0.23}}
  - {<<: *accuracy, metric: train_grad_norm, within: 0, values: {DSGD: [0.35, 1.2], CHOCO-SGD: [1.3, 4.7]}}

figures:
  beer-mnist: {title: A ring of 10 with one digit a node, x: iteration, y: [train_grad_norm, test_top1]}

claims:
  - says: BEER ends at least 3 points of accuracy ahead of CHOCO-SGD.
    method: BEER
    metric: test_top1
    than: {method: CHOCO-SGD}
    behind_at_most: -3
  - says: It ends at most 3 points behind D², which does not compress.
    method: BEER
    metric: test_top1
    than: {method: D²}
    behind_at_most: 3
