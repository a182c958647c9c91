"""Models by name. Importing a module here registers its models."""

from pcode.problems.models import cnn3, densenet, gpt, lenet, linear, lstm, mlp, resnet, vgg, wideresnet  # noqa: F401
from pcode.problems.models.base import models
from pcode.problems.recommenders import ngcf, sequence  # noqa: F401

__all__ = ["models"]
