title: "DeTAG: against D-PSGD, D² and gradient tracking, on sorted data over a ring that mixes slowly"
source: Lu and De Sa, ICML 2021 (arXiv 2006.08085). The claims are our reading of its abstract.
stand_in:
  quick: 8 × 8 digits and 20 hidden units for 400 steps, in place of pooled Fashion-MNIST and 100 for 800.
caveat: A small network on pooled Fashion-MNIST takes the place of the paper's. Settings are recalled from the paper, and unchecked, or else ours and chosen after seeing results.
per: kappa
columns: [mean_train_objective, mean_test_top1]

figures:
  detag:
    title: An iteration is one batch and one round of gossip, for every method
    x: iteration
    y: mean_train_objective
    facet: kappa
    yscale: log
    ceiling: 4

claims:
  - &ahead
    says: On the slow ring, DeTAG's nodes end with a lower objective than those of D², gradient tracking and D-PSGD.
    method: DeTAG
    where: {kappa: 0.1}
    metric: mean_train_objective
    than: {method: [D² by W, D², gradient tracking, D-PSGD]}
    ratio_at_most: 1
  - {<<: *ahead, says: "On the ordinary ring, they end at most 10% above each.", where: {kappa: 1}, ratio_at_most: 1.1}
