title: "DoCoM: the losses that its authors print for BEER on LEAF's synthetic set"
source: Yau and Wai, TMLR 2023 (arXiv 2202.00255), with the set of Caldas et al. (arXiv 1812.01097). The claim is ours.
stand_in:
  quick: 600 steps on batches of 10, in place of 10,000 on batches of 100.
columns: [worst_printed_loss, bits_transmitted]

published:
  - source: It is printed in the authors' notebook, and judged to three significant digits.
    metric: worst_printed_loss
    within: 0.00005
    values: {BEER top-5%: 0.03712, BEER QSGD: 0.03708}

figures:
  docom-leaf: {title: The worst node of a ring of 25, x: [iteration, bits_transmitted], y: worst_printed_loss, yscale: log}

claims:
  - says: With either compressor, the worst node's loss ends at most half as high as without communication.
    method: [BEER top-5%, BEER QSGD]
    metric: worst_printed_loss
    than: {method: no communication}
    ratio_at_most: 0.5
