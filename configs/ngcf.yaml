# NGCF on MovieLens-100K, by all-reduce Adam on two nodes that hold half of the users each.
#   pcode --config configs/ngcf.yaml --data_dir data/movielens
data: ratings
arch: ngcf
optimizer: all_reduce
local_optimizer: adam
n_nodes: 2
partition_data: sorted
batch_size: 512  # on each node
lr: 0.005
weight_decay: 0
num_epochs: 10
eval_n_points: 10
scoring: quick
eval_grad: false
eval_worst: false
