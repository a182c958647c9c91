title: "FSPDA: sparsity, topology and data heterogeneity on random links"
source: Yau, Liu and Wai, arXiv 2410.18774. The experiments are those of the authors' scripts; the claims are in our words.
stand_in:
  quick: softmax regression on 8 × 8 digits for 700 steps, in place of a network on MNIST for 3,000.
caveat: It takes 3,000 large steps with dense messages, where the authors take 10 million small ones.
per: partition_data
columns: [worst_train_loss, consensus_error, bits_transmitted]

figures:
  fspda-sparsity:
    title: FSPDA on the complete graph of 10, by active links and entries sent
    method: ["1 link, k", "10 links, k", "45 links, k", "1 link, 10·k", "1 link, 100·k"]
    x: iteration
    y: &both [worst_train_loss, consensus_error]
    yscale: log
  fspda-topology:
    title: FSPDA with one active link a step, by graph
    method: [complete, random graph, ring]
    x: iteration
    y: *both
    yscale: log
  fspda-heterogeneity:
    title: Shuffled and sorted data, with one link or one sender a step
    method: [FSPDA, CHOCO-SGD, Swarm-SGD, no communication]
    x: [iteration, bits_transmitted]
    y: worst_train_loss
    facet: partition_data
    yscale: log

claims:
  - says: More links or more entries bring the nodes closer together.
    method: ["10 links, k", "45 links, k", "1 link, 10·k", "1 link, 100·k"]
    metric: consensus_error
    than: {method: ["1 link, k", "10 links, k", "1 link, k", "1 link, 10·k"]}
    paired: true
    ratio_at_most: 1
  - says: Sparsity hardly slows the average model. With 100 times fewer entries its loss is at most 25% higher.
    method: "1 link, k"
    metric: train_loss
    than: {method: "1 link, 100·k"}
    ratio_at_most: 1.25
  - says: The graph hardly matters in the end. The worst node's loss is at most 25% above that on the complete graph.
    method: [random graph, ring]
    metric: worst_train_loss
    than: {method: complete}
    ratio_at_most: 1.25
  - says: Sorting the data raises the loss of FSPDA's worst node by at most half.
    method: FSPDA
    where: {partition_data: sorted}
    metric: worst_train_loss
    than: {where: {partition_data: random}}
    ratio_at_most: 1.5
  - says: On sorted data and for the same bits, FSPDA's worst node is better than those of CHOCO-SGD and Swarm-SGD.
    method: FSPDA
    where: {partition_data: sorted}
    metric: worst_train_loss
    than: {method: [CHOCO-SGD, Swarm-SGD]}
    same: bits_transmitted
    ratio_at_most: 1
