title: "CHOCO 2019: average consensus on a ring of 25, against exact and naively quantized gossip"
source: Koloskova, Stich and Jaggi, ICML 2019. The claims are in our words, and are not checked against its text.
caveat: Random unit vectors take the place of epsilon's. Settings are recalled from the paper, and unchecked, or else ours and chosen after seeing results.
tuned_by: mean_squared_distance_to_optimum
columns: [mean_squared_distance_to_optimum, bits_transmitted]

figures:
  choco-gossip:
    title: Squared distance from the true average, on a ring of 25
    x: [iteration, bits_transmitted]
    y: mean_squared_distance_to_optimum
    yscale: log

claims:
  - says: With 8-bit QSGD, CHOCO-Gossip brings the squared error to 1e-10 in at most 1.5 times the rounds of exact gossip.
    method: CHOCO QSGD
    metric: mean_squared_distance_to_optimum
    reach: 1e-10
    cost: iteration
    than: {method: exact}
    ratio_at_most: 1.5
  - says: With sparsifiers the error falls linearly. Each quarter of the run takes at least a third off it.
    method: [CHOCO top-k, CHOCO random-k]
    metric: mean_squared_distance_to_optimum
    stretches: 4
    at_most: 0.667
  - says: Naively quantized gossip levels off or diverges. CHOCO-Gossip ends with a tenth of its error or less with the same compressor.
    method: [CHOCO QSGD, CHOCO random-k]
    metric: mean_squared_distance_to_optimum
    than: {method: [naive QSGD, naive random-k]}
    paired: true
    ratio_at_most: 0.1
