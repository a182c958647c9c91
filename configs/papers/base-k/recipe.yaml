title: "Base-(k+1) graphs: consensus error by round, against ring, torus and exponential graphs"
source: Takezawa et al., arXiv 2305.11420. The claims are our reading of the README of the authors' code.
per: n_nodes
tuned_by: consensus_error
columns: [consensus_error, bits_transmitted]

figures:
  base-k: {title: Averaging one normal number a node, x: rounds, y: consensus_error, facet: n_nodes, yscale: log}

claims:
  - says: Base-(k+1) reaches the exact average in finitely many rounds, for any n. By round 24 the error is below 1e-12.
    method: [Base-2, Base-3, Base-5]
    metric: consensus_error
    at: 0.6
    at_most: 1e-12
  - says: With one neighbour a round, Base-2 ends 100 times closer to the average than the ring, the torus and both exponential graphs.
    method: Base-2
    metric: consensus_error
    than: {method: [ring, torus, exponential, 1-peer exponential]}
    ratio_at_most: 0.01
  - says: Base-2 brings the error to 1e-4 with fewer bits than the exponential graph.
    method: Base-2
    metric: consensus_error
    reach: 1e-4
    cost: bits_transmitted
    than: {method: exponential}
    ratio_at_most: 1
