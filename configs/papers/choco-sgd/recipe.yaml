title: "CHOCO 2019: logistic regression on sorted and shuffled data, beside D-PSGD, DCD and ECD"
source: Koloskova, Stich and Jaggi, ICML 2019. The claims are our reading of the plots in the authors' notebook.
stand_in:
  quick: digits 5 to 9 against 0 to 4 in place of epsilon, with k at 10% in place of 1%, and 2-bit QSGD.
  medium: MNIST's digits 5 to 9 against 0 to 4 in place of epsilon.
caveat: Unlike the authors' model, ours starts at 0, and QSGD has 15 levels in place of 16.
per: partition_data
columns: [suboptimality, mean_suboptimality, bits_transmitted]

published:
  - source: It is read off the plots in the authors' notebook.
    metric: suboptimality
    values:
      D-PSGD: {sorted: 1.1e-3, random: 8e-4}
      CHOCO top-k: {sorted: 2.5e-3, random: 8e-4}
      CHOCO random-k: {sorted: 3e-3, random: 8e-4}
      CHOCO QSGD: {sorted: 1.3e-3, random: 8e-4}

figures:
  choco-sgd:
    title: Logistic regression on a ring of 9
    x: [iteration, bits_transmitted]
    y: suboptimality
    facet: partition_data
    yscale: log
    ceiling: 2

claims:
  # The paper scores the average model. On shuffled data, that of silent nodes is as good as any.
  - says: On shuffled data, the nodes' own models end within 1.5 times the suboptimality of D-PSGD's.
    method: &choco [CHOCO top-k, CHOCO random-k, CHOCO QSGD]
    where: {partition_data: random}
    metric: mean_suboptimality
    than: {method: D-PSGD}
    ratio_at_most: 1.5
  - says: On sorted data, CHOCO-SGD's average model ends within 3 times the suboptimality of D-PSGD's.
    method: *choco
    where: {partition_data: sorted}
    metric: suboptimality
    than: {method: D-PSGD}
    ratio_at_most: 3
  - says: There, for the same bits, CHOCO-SGD is closer to the optimum than D-PSGD.
    method: *choco
    where: {partition_data: sorted}
    metric: suboptimality
    than: {method: D-PSGD}
    same: bits_transmitted
    ratio_at_most: 1
  - says: There, DCD and ECD stall or diverge. With the same compressor, CHOCO-SGD ends at half their suboptimality or less.
    method: [CHOCO random-k, CHOCO random-k, CHOCO QSGD, CHOCO QSGD]
    where: {partition_data: sorted}
    metric: suboptimality
    than: {method: [DCD random-k, ECD random-k, DCD QSGD, ECD QSGD]}
    paired: true
    ratio_at_most: 0.5
