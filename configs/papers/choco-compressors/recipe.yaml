title: "CHOCO 2020: the table of compressors by method"
source: Koloskova, Lin, Stich and Jaggi, ICLR 2020 (arXiv 1907.09356), Table 1 and section 5 of the submitted version.
stand_in:
  quick: softmax regression on 8 × 8 digits for 20 epochs, in place of ResNet-20 on CIFAR-10 for 300.
  medium: a 784-32-10 network on MNIST for 12 epochs, in place of ResNet-20 on CIFAR-10 for 300.
caveat: A small grid of ours chooses the step sizes, in place of the paper's tuning.
columns: [mean_test_top1, bits_transmitted]

figures:
  choco-compressors: {title: Compressors by method on a ring of 8, kind: table, y: mean_test_top1}

claims:
  - says: With every compressor, CHOCO-SGD ends at most 1.65 points of test accuracy behind all-reduce.
    method:
      - "CHOCO: QSGD 16 bits"
      - "CHOCO: QSGD 8 bits"
      - "CHOCO: QSGD 4 bits"
      - "CHOCO: QSGD 2 bits"
      - "CHOCO: random 50%"
      - "CHOCO: random 10%"
      - "CHOCO: random 1%"
      - "CHOCO: top 50%"
      - "CHOCO: top 10%"
      - "CHOCO: top 1%"
      - "CHOCO: sign"
    metric: mean_test_top1
    than: {method: all-reduce}
    behind_at_most: 1.65
  - says: With sign, it sends at most a twentieth of the bits of all-reduce.
    method: "CHOCO: sign"
    metric: bits_transmitted
    than: {method: all-reduce}
    ratio_at_most: 0.05
  - &worse_than_silence
    says: Under strong unbiased compression DCD fails. It ends at least 5 points behind even nodes that never communicate.
    method: no communication
    metric: mean_test_top1
    than: {method: ["DCD: QSGD 2 bits", "DCD: random 10%", "DCD: random 1%"]}
    behind_at_most: -5
  - <<: *worse_than_silence
    says: So does ECD.
    than: {method: ["ECD: QSGD 2 bits", "ECD: random 10%", "ECD: random 1%"]}

published:
  - source: It is from the paper's Table 1.
    metric: mean_test_top1
    values:
      all-reduce: 92.64
      "CHOCO: QSGD 16 bits": 92.34
      "CHOCO: QSGD 8 bits": 92.30
      "CHOCO: QSGD 4 bits": 91.92
      "CHOCO: QSGD 2 bits": 91.41
      "CHOCO: random 50%": 92.54
      "CHOCO: random 10%": 91.87
      "CHOCO: random 1%": 91.32
      "CHOCO: top 50%": 92.54
      "CHOCO: top 10%": 92.29
      "CHOCO: top 1%": 91.73
      "CHOCO: sign": 92.46
      "DCD: QSGD 16 bits": 92.51
      "DCD: QSGD 8 bits": 92.36
      "DCD: QSGD 4 bits": 23.56
      "DCD: QSGD 2 bits": diverges
      "DCD: random 50%": 92.05
      "DCD: random 10%": diverges
      "DCD: random 1%": diverges
      "DCD: top 50%": 92.40
      "DCD: top 10%": 91.97
      "DCD: top 1%": 89.79
      "DCD: sign": 92.40
      "ECD: QSGD 16 bits": 92.02
      "ECD: QSGD 8 bits": 59.11
      "ECD: QSGD 4 bits": diverges
      "ECD: QSGD 2 bits": diverges
      "ECD: random 50%": diverges
      "ECD: random 10%": diverges
      "ECD: random 1%": diverges
      "ECD: top 50%": 2 of 3 diverge
      "ECD: top 10%": 2 of 3 diverge
      "ECD: top 1%": 2 of 3 diverge
      "ECD: sign": diverges
