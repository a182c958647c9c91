title: "SPARQ-SGD: bits to reach an accuracy, against CHOCO-SGD and D-PSGD"
source: Singh, Data, George and Diggavi, arXiv 1910.14280. The claims put numbers of ours to its abstract.
stand_in:
  quick: 8 × 8 digits on a ring of 10, in place of MNIST on a ring of 60.
caveat: Settings are recalled from the paper, and unchecked, or else ours and chosen after seeing results.
columns: [mean_test_top1, test_top1, bits_transmitted]

figures:
  sparq-sgd:
    title: Softmax regression on a ring, with classes shared out unevenly
    x: bits_transmitted
    xscale: log
    y: [mean_test_top1, test_top1]

claims:
  - &fewer_bits
    says: SPARQ-SGD brings the nodes' own models to 80% test accuracy with at most a twentieth of the bits of D-PSGD.
    method: SPARQ-SGD
    metric: mean_test_top1
    reach: 80
    cost: bits_transmitted
    than: {method: D-PSGD}
    ratio_at_most: 0.05
  - <<: *fewer_bits
    says: It needs at most half the bits of CHOCO-SGD with signs, or with top-k.
    than: {method: [CHOCO sign, CHOCO top-k]}
    ratio_at_most: 0.5
  - <<: *fewer_bits
    says: It needs at most half the bits of CHOCO-SGD with its own compressor.
    than: {method: CHOCO signs of top-k}
    ratio_at_most: 0.5
  - <<: *fewer_bits
    says: It brings the average model to 85% with at most half the bits of any CHOCO-SGD.
    metric: test_top1
    reach: 85
    than: {method: [CHOCO sign, CHOCO top-k, CHOCO signs of top-k]}
    ratio_at_most: 0.5
