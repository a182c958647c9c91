title: "EF21: non-convex logistic regression with top-k, on four LIBSVM sets"
source: Richtárik, Sokolov and Fatkhullin, NeurIPS 2021. The claim is our reading of the authors' poster.
stand_in:
  quick: digits 5 to 9 against 0 to 4, in place of four LIBSVM sets.
caveat: As in the paper, the first gradient is compressed too. The authors' code sends it whole, and gives the remainder of the rows to the last node.
per: data
tuned_by: train_objective
columns: [iteration, train_grad_norm^2]

published:
  - source: It is read off the authors' poster. Each is one run from a start that was not seeded.
    metric: iteration
    height: 1e-7
    values: {EF21: {phishing: 400, mushrooms: 2208, a9a: 247, w8a_train: 2800}}

figures:
  ef21: {title: "EF21 on 20 nodes, from several starts", x: iteration, y: train_grad_norm^2, facet: data, yscale: log}

claims:
  - says: With steps far above the theory's, EF21 brings the squared gradient norm to 1e-7 within 5,000 steps.
    method: EF21
    metric: train_grad_norm^2
    at_most: 1e-7
