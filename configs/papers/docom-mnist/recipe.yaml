title: "DoCoM: a network on sorted MNIST, against BEER and CHOCO-SGD"
source: Yau and Wai, TMLR 2023 (arXiv 2202.00255). The settings are the authors', who store no results for them.
stand_in:
  quick: 8 × 8 digits and 20 hidden units, in place of MNIST and 100.
columns: [worst_train_loss, worst_test_top1, bits_transmitted]

figures:
  docom-mnist: {title: The worst node of a ring of 10, x: [samples, bits_transmitted], y: worst_train_loss, yscale: log}

claims:
  - &ahead
    says: For the same bits, DoCoM's worst node has a lower loss than those of BEER and CHOCO-SGD.
    method: DoCoM
    metric: worst_train_loss
    than: {method: [BEER, CHOCO-SGD]}
    same: bits_transmitted
    ratio_at_most: 1
  - {<<: *ahead, says: So it has for the same gradient evaluations., same: samples}
