title: "CP-SGD: against DSGD and CHOCO-SGD, for each compressor, and as the nodes grow in number"
source: Xie, Yi, Wang, Cao and Ren, arXiv 2403.01322. The claims are our reading of its abstract.
caveat: Settings are recalled from the paper, and unchecked, or else ours and chosen after seeing results.
per: [n_nodes, gradient_noise]
columns: [mean_squared_train_grad_norm, train_grad_norm^2]

figures:
  cp-sgd:
    title: Each node's own model on a ring of 6, with top-2
    method: [CP-SGD, DSGD, CHOCO-SGD, no communication]
    facet: gradient_noise
    <<: &error {x: iteration, y: mean_squared_train_grad_norm, yscale: log}
  cp-sgd-compressors:
    title: CP-SGD with exact gradients
    method: &compressors [uncompressed, random-25%, sign, 4-bit QSGD]
    <<: *error
    x: [iteration, bits_transmitted]
  cp-sgd-speed-up:
    title: The average model, with noisy gradients
    kind: finals
    method: [CP-SGD by size, all-reduce]
    x: n_nodes
    xscale: log
    y: train_grad_norm^2
    tail: 0.5
    yscale: log

claims:
  - &ahead
    says: With exact gradients, CP-SGD's nodes end with a hundredth of the squared gradient norm of DSGD and CHOCO-SGD, or less.
    method: CP-SGD
    where: {gradient_noise: 0}
    metric: mean_squared_train_grad_norm
    than: {method: [DSGD, CHOCO-SGD]}
    ratio_at_most: 0.01
  - {<<: *ahead, says: "With noise, they are still ahead of both.", where: {gradient_noise: 0.07}, tail: 0.3, ratio_at_most: 1}
  - says: With every compressor the error falls linearly. Each fifth of the run at least halves it, on every seed.
    method: [CP-SGD, uncompressed, random-25%, sign, 4-bit QSGD]
    where: {gradient_noise: 0}
    metric: mean_squared_train_grad_norm
    stretches: 5
    floor: 1e-24
    at_most: 0.5
  - says: The average model's error falls at least as 1/√n. With 16 times the nodes it is at most a quarter.
    method: CP-SGD by size
    where: {n_nodes: 32}
    metric: train_grad_norm^2
    tail: 0.5
    than: {where: {n_nodes: 2}}
    ratio_at_most: 0.25
