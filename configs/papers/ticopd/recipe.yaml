title: "TiCoPD: a constant step on label-sorted data, against CHOCO-SGD and CP-SGD"
source: Liu, Yau and Wai, arXiv 2501.05701. The claims are our reading of its abstract.
stand_in:
  quick: softmax regression on 8 × 8 digits, in place of a neural network on MNIST.
caveat: These are not the paper's experiments. The problem is that of its authors' scripts for FSPDA and DoCoM, with a shorter run.
columns: [worst_train_objective, consensus_error, bits_transmitted]

figures:
  ticopd:
    title: A constant step on a sorted ring of 10, with top-10% compression
    x: [iteration, bits_transmitted]
    y: [worst_train_objective, consensus_error]
    method: [TiCoPD, CP-SGD, CHOCO-SGD, D-PSGD]
    yscale: log

claims:
  - says: With a constant step, TiCoPD's worst node ends with a training objective at least 10% below CHOCO-SGD's.
    method: TiCoPD
    metric: worst_train_objective
    than: {method: CHOCO-SGD}
    ratio_at_most: 0.9
  - says: Its nodes end at most half as far apart as CHOCO-SGD's.
    method: TiCoPD
    metric: consensus_error
    than: {method: CHOCO-SGD}
    ratio_at_most: 0.5
  - says: For the same bits, its worst node is no worse than that of CP-SGD, the earlier primal-dual method.
    method: TiCoPD
    metric: worst_train_objective
    than: {method: CP-SGD}
    same: bits_transmitted
    ratio_at_most: 1
  - says: For the same bits, it is no worse than that of D-PSGD.
    method: TiCoPD
    metric: worst_train_objective
    than: {method: D-PSGD}
    same: bits_transmitted
    ratio_at_most: 1
