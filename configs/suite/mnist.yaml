# Larger messages: softmax regression on MNIST, with two classes on each node.
version: 1

base:
  data: mnist
  arch: logistic_regression
  n_nodes: 10
  graph_topology: ring
  partition_data: classes
  classes_per_node: 2
  batch_size: 8
  momentum_factor: 0
  weight_decay: 1e-4
  stop_criteria: iteration
  num_iterations: 120
  eval_n_points: 10
  eval_subset: 256

tune:
  metric: mean_train_objective
  target: 0.853
