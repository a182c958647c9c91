import torch

from pcode.problems.samples import Data, TensorSamples
from pcode.workloads.data.base import datasets, hold_out


@datasets.register("digits")
def digits(test_fraction: float = 0.2) -> Data:
    """1,797 handwritten digits of 8 × 8 pixels (Alpaydin and Kaynak, UCI), as scikit-learn ships them."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    everything = TensorSamples(torch.from_numpy(pixels / 16).view(-1, 1, 8, 8), torch.from_numpy(labels).long())
    train, test = (TensorSamples(*everything.take(rows)) for rows in hold_out(len(labels), test_fraction))
    return Data(train, test if len(test) else None, input_shape=(1, 8, 8), n_classes=10)
