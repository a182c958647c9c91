"""Models by name. Importing a module here registers its models."""

from pcode.workloads.models import cnn3, densenet, gpt, lenet, linear, lstm, mlp, resnet, vgg, wideresnet  # noqa: F401
from pcode.workloads.models.base import models

__all__ = ["models"]
