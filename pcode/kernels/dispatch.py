"""The one place that decides whether tuned code runs, or the plain torch form that any device can run."""

import functools
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")

# Tests empty this set to run the code meant for GPUs on the CPU.
TUNED_DEVICES = {"cpu"}


def is_tuned(tensor: torch.Tensor) -> bool:
    """Whether code that is tuned for a CPU's memory, such as NumPy's, can work on this tensor."""
    return tensor.is_cpu and "cpu" in TUNED_DEVICES


class Kernel(Generic[Arguments, Outcome]):
    """Decorates the plain form, whose first argument is a tensor. A call takes the first tuned form that applies."""

    def __init__(self, plain: Callable[Arguments, Outcome]) -> None:
        functools.update_wrapper(self, plain)
        self.plain = plain
        self._tuned: list[tuple[Callable[..., object] | None, Callable[Arguments, Outcome]]] = []

    def tuned(
        self, when: Callable[..., object] | None = None
    ) -> Callable[[Callable[Arguments, Outcome]], Callable[Arguments, Outcome]]:
        """Decorates a form for the CPU. `when` sees the same arguments, and says whether it applies."""

        def add(form: Callable[Arguments, Outcome]) -> Callable[Arguments, Outcome]:
            self._tuned.append((when, form))
            return form

        return add

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Outcome:
        if is_tuned(arguments[0]):  # type: ignore[arg-type]
            for applies, form in self._tuned:
                if applies is None or applies(*arguments, **keywords):
                    return form(*arguments, **keywords)
        return self.plain(*arguments, **keywords)
