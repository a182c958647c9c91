from typing import Annotated, ClassVar, Literal

from pydantic import Field

from pcode.parameters.declare import (
    BelowOne,
    Count,
    FilePath,
    Fraction,
    Group,
    Natural,
    NonNegative,
    Positive,
    Real,
    Text,
    Texts,
    flag,
    part_flag,
)

MOST_LAYERS = 10_000  # layers are built one by one, so far more would fill the memory before they could be counted
Layers = Annotated[Count, Field(le=MOST_LAYERS)]


class DataFlags(Group):
    """Data"""

    switches: ClassVar[tuple[str, ...]] = ("data", "problem")

    data: FilePath = part_flag("cifar10", "A data set's name (see `pcode list`), or your own file or folder.")
    data_dir: FilePath = part_flag("./data/", "Where data sets are kept, each in a folder of its name.", "launch")
    data_mirror: Text | None = part_flag(None, "Download from this address instead of the publisher's.", "launch")
    partition_data: Text | None = part_flag(
        None,
        "How samples are shared out, such as random or sorted (see `pcode list`). Unset: each node has all.",
        switches=(),
    )
    dirichlet_alpha: Positive = part_flag(
        0.5, "The smaller, the fewer classes each node holds.", sets={"partition_data": "dirichlet"}
    )
    reshuffle_per_epoch: bool = part_flag(
        False, "Draw the partition again after each pass over a shard.", switches=("partition_data",)
    )
    test_fraction: BelowOne | None = part_flag(None, "Share held out as the test set, where the data has none.")
    validation_fraction: BelowOne = flag(0.0, "Share of the training data held out for the validation_ columns.")
    test_data: FilePath | None = part_flag(None, "The test set of your own data, in the same format.")
    partition_column: Text | None = part_flag(
        None, "With --partition_data by_column: name or number of the column that says whose a row is."
    )
    drop_columns: Texts | None = part_flag(None, "Names or numbers of a table's columns to leave out of the features.")
    keep_ids: bool = part_flag(False, "Learn from the columns of a table that pcode takes for ids, too.")
    separator: Text | None = part_flag(
        None, "What separates a table's cells: a character, tab or space. Unset: detected."
    )
    decimal_mark: Literal[".", ","] | None = part_flag(
        None, "The decimal mark of a table's numbers, '.' or ','. Unset: detected."
    )
    header: bool | None = part_flag(None, "Whether a line names a table's columns. Unset: detected.")
    target_column: Text | None = part_flag(None, "Name or number of a table's target column. Unset: the last.")
    task: Literal["classification", "regression"] | None = part_flag(None, "Unset: inferred from the targets.")
    standardize: bool = part_flag(False, "Scale each feature to mean 0 and variance 1.")
    raw_pixels: bool = part_flag(False, "Leave pixels at their values from 0 to 255.")
    constant_feature: bool = part_flag(False, "Append a feature of 1 to each sample.")
    feature_scale: Positive = part_flag(1.0, "A factor on all features, the constant one included.")
    drop_remainder: bool = part_flag(False, "Drop the last training samples, so that all shards are of one size.")
    image_size: Count | None = part_flag(None, "Side to which the images of a folder are scaled.")
    tokenizer: Literal["words", "characters"] = part_flag("words", "What a token of text is.")
    use_lmdb_data: bool = part_flag(False, "Read ImageNet from lmdb/{train,val}.lmdb.", "launch")
    num_workers: Natural = part_flag(4, "Threads that decode image files.", "launch", aliases=("-j",))
    train_size: Count | None = part_flag(None, "tomshardware: training rows a node, and its batch size.")
    data_dim: Count = part_flag(1000, "Features of generated data.")
    num_classes: Count = part_flag(10, "Classes of generated data.")
    num_train_samples: Count = part_flag(1000, "Generated training samples, over all nodes.")
    condition_number: Annotated[Real, Field(ge=1)] = part_flag(10.0, "quadratic: that of every node's Hessian.")
    heterogeneity: NonNegative = part_flag(1.0, "quadratic, least_squares: how non-IID the nodes' data are.")
    label_noise: NonNegative = part_flag(0.0, "least_squares: standard deviation of the noise on the targets.")


class ModelFlags(Group):
    """Model"""

    switches: ClassVar[tuple[str, ...]] = ("arch", "problem")

    arch: Text = part_flag("resnet20", "The model (see `pcode list`).", aliases=("-a",))
    loss: Literal["cross_entropy", "sigmoid"] = part_flag("cross_entropy", "The loss of a classifier.")
    dtype: Literal["float32", "float64"] = flag("float32", "The type of parameters and of uncompressed messages.")
    init_distribution: Literal["uniform", "normal"] | None = flag(
        None, "Draw every parameter's start from [0, 1) or N(0, 1). Unset: the model's own start."
    )
    init_scale: NonNegative = flag(
        1.0, "A factor on the draws of --init_distribution.", when=lambda s: s.init_distribution
    )
    init_per_node: bool = flag(False, "Each node draws a start of its own.", when=lambda s: s.init_distribution)
    bias: bool = part_flag(True, "logistic_regression, binary_logistic: whether there is a bias.")
    feedforward_width: Count = part_flag(100, "feedforward: hidden units.")
    norm: Literal["batch", "group"] = part_flag("batch", "The normalisation layers of image models.")
    drop_rate: BelowOne = part_flag(0.0, "Dropout probability.")
    mlp_layers: Layers = part_flag(2, "mlp: hidden layers.")
    mlp_hidden: Count = part_flag(128, "mlp: units a layer.")
    densenet_growth_rate: Count = part_flag(12, "densenet: channels that each layer adds.")
    densenet_bc_mode: bool = part_flag(False, "densenet: bottleneck layers, half as many.")
    densenet_compression: Annotated[Fraction, Field(gt=0)] = part_flag(0.5, "densenet: share kept by a transition.")
    wideresnet_widen_factor: Count = part_flag(4, "wideresnet: multiplies the widths 16, 32 and 64.")
    rnn_n_hidden: Count = part_flag(200, "rnn_lm: width of the embedding and of each layer.")
    rnn_n_layers: Layers = part_flag(2, "rnn_lm: LSTM layers.")
    rnn_bptt_len: Count = part_flag(35, "Tokens of each sequence in a step.")
    rnn_clip: NonNegative = part_flag(0.25, "rnn_lm: cap on the norm of a node's gradient; 0 for none.")
    rnn_use_pretrained_emb: bool = part_flag(True, "rnn_lm: start from GloVe vectors, if they are in --data_dir.")
    rnn_tie_weights: bool = part_flag(True, "rnn_lm: the output layer shares the embedding.")
    rnn_weight_norm: bool = part_flag(False, "rnn_lm: weight normalisation of the LSTM.")
    gpt_layers: Layers = part_flag(2, "gpt: blocks.")
    gpt_heads: Count = part_flag(4, "gpt: attention heads.")
    gpt_width: Count = part_flag(128, "gpt: width of the embedding.")
