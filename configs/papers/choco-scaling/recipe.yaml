title: "CHOCO 2020: scaling over ring, torus and the social graph"
source: Koloskova, Lin, Stich and Jaggi, ICLR 2020 (arXiv 1907.09356), section 6 of the submitted version.
stand_in:
  quick: softmax regression on 8 × 8 digits in place of ResNets on CIFAR-10, and on rings and tori 15 epochs in place of 300.
  medium: a 784-32-10 network on MNIST for 32 epochs, in place of ResNets on CIFAR-10 for 300.
caveat: A small grid of ours chooses the step sizes, in place of the paper's tuning.
per: n_nodes
columns: [mean_test_top1, bits_transmitted]

published:
  - source: It is from the paper's Table 3.
    metric: mean_test_top1
    values: {"centralized, 32 nodes": 93.00, D-PSGD social: 92.29, CHOCO social: 91.90}

figures:
  choco-scaling:
    title: More nodes share the same epochs; CHOCO-SGD sends signs
    kind: finals
    method: [centralized, D-PSGD ring, D-PSGD torus, CHOCO ring, CHOCO torus, no communication]
    x: n_nodes
    xscale: log
    y: mean_test_top1
  choco-social:
    title: The social graph of 32 nodes
    method: ["centralized, 32 nodes", D-PSGD social, CHOCO social, "no communication, 32 nodes"]
    x: [epoch, bits_transmitted]
    y: mean_test_top1

claims:
  - says: At 64 nodes, accuracy follows the spectral gap. Centralized SGD is ahead of the torus, and the torus of the ring.
    method: [centralized, D-PSGD torus, CHOCO torus]
    where: {n_nodes: 64}
    metric: mean_test_top1
    than: {method: [D-PSGD torus, D-PSGD ring, CHOCO ring]}
    paired: true
    behind_at_most: 0
  - says: For the same bits, CHOCO-SGD is more accurate than D-PSGD on the same graph, at every size.
    scales: [paper]  # On a small problem, the bits of CHOCO-SGD buy D-PSGD less than silent nodes learn.
    method: [CHOCO ring, CHOCO torus, CHOCO social]
    metric: mean_test_top1
    than: {method: [D-PSGD ring, D-PSGD torus, D-PSGD social]}
    paired: true
    same: bits_transmitted
    behind_at_most: 0
  - &fewer_bits
    says: On 64 nodes, CHOCO-SGD brings their own models to 92% with at most a tenth of the bits of D-PSGD on the same graph.
    scales: [quick, medium]
    method: [CHOCO ring, CHOCO torus]
    where: {n_nodes: 64}
    metric: mean_test_top1
    reach: 92
    cost: bits_transmitted
    than: {method: [D-PSGD ring, D-PSGD torus]}
    paired: true
    ratio_at_most: 0.1
  - <<: *fewer_bits
    says: So it does on the social graph.
    method: CHOCO social
    where: {}
    than: {method: D-PSGD social}
  - says: On the social graph, CHOCO-SGD ends at most 1.5 points behind centralized SGD.
    method: CHOCO social
    metric: mean_test_top1
    than: {method: "centralized, 32 nodes"}
    behind_at_most: 1.5
