# A small GPT on 4 nodes under six ways of communicating, to be read as perplexity against bits. Give it a text:
#
#   pcode sweep configs/language_model.yaml --data input.txt --out runs/gpt
#   pcode plot runs/gpt --x bits_transmitted --y mean_test_ppl -o gpt.png
#
# The methods share one learning rate and one seed, and none is tuned. `pcode compare --config` would tune them.
base:
  data: input.txt
  tokenizer: characters
  test_fraction: 0.02
  arch: gpt
  gpt_width: 64
  rnn_bptt_len: 32
  n_nodes: 4
  batch_size: 16
  lr: 0.006
  lr_schedule_scheme: cosine
  cosine_warmup_epoch: 1
  weight_decay: 0.01
  stop_criteria: iteration
  num_iterations: 600
  steps_per_epoch: 30
  eval_n_points: 10
  eval_subset: 2000
  eval_grad: false

methods:
  all-reduce: {optimizer: all_reduce, local_optimizer: adamw}
  DiLoCo: {optimizer: diloco, local_optimizer: adamw, local_steps: 20, outer_momentum: 0.5}
  streaming DiLoCo:
    optimizer: streaming_diloco
    local_optimizer: adamw
    local_steps: 20
    outer_momentum: 0.5
    fragments: 4
    fragment_delay: 1
    fragment_mix: 0.5
    comm_op: quantize_qsgd
    quantize_level: 4
    is_biased: true
  DeMo: {optimizer: demo}
  SPARTA: {optimizer: sparta, local_optimizer: adamw, sparta_fraction: 0.05}
  CHOCO-SGD:
    optimizer: parallel_choco_v
    local_optimizer: adamw
    graph_topology: ring
    comm_op: sign
    consensus_stepsize: 0.45
