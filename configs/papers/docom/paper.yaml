# Origins. scripts: exps/lenet-femnist.sh of github.com/OscarYau525/docom. ours: our own choice.
version: 1

base:
  data: femnist                           # scripts
  arch: lenet                             # scripts
  n_nodes: 36                             # scripts
  graph_topology: ring                    # scripts
  batch_size: 32                          # scripts
  weight_decay: 1e-4                      # scripts
  momentum_factor: 0.9                    # scripts: left at its default
  stop_criteria: iteration                # scripts
  num_iterations: 120000                  # scripts
  steps_per_epoch: 200                    # scripts: their epoch is one evaluation interval
  eval_freq: 200                          # scripts
  log_eval: true                          # scripts
  scoring: quick                          # ours
  eval_grad: false                        # ours
  lr: 0.01                                # scripts
  lr_schedule_scheme: custom_multistep    # scripts
  lr_change_epochs: 20,200,400            # scripts

methods:
  DoCoM:
    <<: &hybrid {batch_size: 16, initial_batch_num: 10000, momentum_beta: 0.3}    # scripts
    optimizer: docom_v                    # scripts
    beta_change_epochs: 50,200,400        # scripts
    comm_op: compress_top_k               # scripts
    compress_ratio: 0.95                  # scripts
    consensus_stepsize: 0.2               # scripts
  BEER: {optimizer: beer_v, comm_op: compress_top_k, compress_ratio: 0.95, consensus_stepsize: 0.2}                   # scripts
  CHOCO-SGD: {optimizer: parallel_choco_v, comm_op: compress_top_k, compress_ratio: 0.9, consensus_stepsize: 0.25}    # scripts
  GNSD: &uncompressed {optimizer: gnsd, num_iterations: 60000, lr: 0.02, lr_change_epochs: "20,100,175"}              # scripts
  GT-HSGD: {<<: [*hybrid, *uncompressed], optimizer: gt_hsgd, beta_change_epochs: "50,100,175"}                       # scripts
  no communication: {optimizer: sgd, comm_algo: all_reduce, local_step: 1000000000, turn_on_local_step_from: 0}  # ours

seeds: [1]                                # scripts
