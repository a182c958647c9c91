title: "DoCoM: against BEER, CHOCO-SGD, GNSD and GT-HSGD"
source: Yau and Wai, TMLR 2023 (arXiv 2202.00255). The claims are our reading of its abstract.
stand_in:
  quick: softmax regression on sorted 8 × 8 digits over 10 nodes, in place of LeNet on FEMNIST over 36.
columns: [worst_train_objective, worst_test_top1, bits_transmitted]

figures:
  docom:
    title: The worst node of a ring
    x: [samples, bits_transmitted]
    y: [worst_train_objective, consensus_error]
    yscale: log

claims:
  - says: For the same gradient evaluations, DoCoM's worst node has a lower objective than those of BEER and CHOCO-SGD.
    method: DoCoM
    metric: worst_train_objective
    than: {method: [BEER, CHOCO-SGD]}
    same: samples
    ratio_at_most: 1
  - says: For the same bits, it has a lower objective than those of GNSD and GT-HSGD, which do not compress.
    method: DoCoM
    metric: worst_train_objective
    than: {method: [GNSD, GT-HSGD]}
    same: bits_transmitted
    ratio_at_most: 1
  - says: Compression costs it few samples. It ends at most 25% above GT-HSGD.
    method: DoCoM
    metric: worst_train_objective
    than: {method: GT-HSGD}
    ratio_at_most: 1.25
