title: "MoTEF: speed-up with the number of nodes, and logistic regression on sorted a9a"
source: Islamov, Gao and Stich, ICLR 2025. The experiments are those of the authors' scripts; the claims are in our words.
stand_in:
  quick: digits 5 to 9 against 0 to 4 for 600 steps, in place of a9a for 6,000.
caveat: Only the run on 40 nodes has settings of ours, inferred from the authors' plot after seeing results.
per: n_nodes
tuned_by: train_objective
columns: [train_grad_norm, test_top1, mean_squared_distance_to_optimum]

published:
  - source: For the speed-up, of which the authors give no numbers, it is from one run of their solver.
    metric: mean_squared_distance_to_optimum
    tail: 0.5
    factor: 1.5
    values: {"MoTEF, λ = 0.005": {2: 8.01e-3, 4: 2.89e-3, 8: 1.03e-3, 16: 3.1e-4}, "MoTEF, λ = 1": {16: 3.27e-3}}
  - &plot
    source: On a9a it is read off their one plot, at 49,600 bits a step.
    metric: test_top1
    within: 0.5
    step: 2000
    values: {"MoTEF, 40 nodes": 76.4}
  - {<<: *plot, step: 3750, values: {"MoTEF, 40 nodes": 82.1}}
  - {<<: *plot, step: 4550, values: {"MoTEF, 40 nodes": 73.0}}
  - {<<: *plot, step: 6050, values: {"MoTEF, 40 nodes": 82.5}}

figures:
  motef-speed-up:
    title: Noisy quadratics on a ring, with top-2
    kind: finals
    method: ["MoTEF, λ = 0.005", "MoTEF, λ = 1"]
    x: n_nodes
    y: mean_squared_distance_to_optimum
    tail: 0.5
    yscale: log
  motef-methods:
    title: A ring of 100, with batches of 5
    method: [MoTEF, BEER, CHOCO-SGD, DSGD, D², no communication]
    x: iteration
    y: [train_grad_norm, test_top1]
  motef-ring: {title: "A ring of 40, with batches of 100", method: ["MoTEF, 40 nodes"], x: iteration, y: test_top1}

claims:
  - says: The error falls at least as 1/n. With 8 times the nodes it is at most an eighth.
    method: ["MoTEF, λ = 0.005"]
    where: {n_nodes: 16}
    metric: mean_squared_distance_to_optimum
    tail: 0.5
    than: {where: {n_nodes: 2}}
    ratio_at_most: 0.125
  - says: On 16 nodes, momentum at least halves the error.
    method: ["MoTEF, λ = 0.005"]
    where: {n_nodes: 16}
    metric: mean_squared_distance_to_optimum
    tail: 0.5
    than: {method: ["MoTEF, λ = 1"]}
    ratio_at_most: 0.5
  - says: With small batches, MoTEF ends with a lower gradient norm than BEER, CHOCO-SGD, DSGD and D².
    method: MoTEF
    metric: train_grad_norm
    than: {method: [BEER, CHOCO-SGD, DSGD, D²]}
    ratio_at_most: 1
