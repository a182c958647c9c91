# The sequence model on MovieLens-100K, by Adam on an asynchronous parameter server with two workers.
#   pcode --config configs/sequence_dnn.yaml --data_dir data/movielens
data: ratings
arch: sequence_dnn
optimizer: parameter_server
ps_mode: async
local_optimizer: adam
n_nodes: 2
partition_data: random
batch_size: 512
lr: 0.001
weight_decay: 0
num_epochs: 10
eval_n_points: 10
scoring: quick
eval_grad: false
eval_worst: false
