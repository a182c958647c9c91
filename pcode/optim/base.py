"""What an algorithm is, and the registry of them."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pcode.errors import require
from pcode.optim.auto import Rule
from pcode.optim.search import Range
from pcode.optim.settings import Configurable, configure, groups_of, has_fields, has_no_constructor, settings_of
from pcode.problems.oracle import Oracle
from pcode.registry import Factory, Registry, arguments_of, call_with, is_built_in
from pcode.rows import Rate, Rows

# What a variant may depend on besides flags: the graph, a non-smooth term, attackers or an aggregator, and churn.
CIRCUMSTANCES = ("topology", "is_composite", "is_byzantine", "gossips_under_churn")


class Method(Configurable):
    """What `--optimizer` names: its settings, and what it declares of itself."""

    sends: ClassVar[str] = ""  # for the catalogue
    exact: ClassVar[bool | None] = None  # whether, on non-IID data and with exact gradients, the limit is the optimum
    compresses: ClassVar[bool] = True  # whether --comm_op acts
    has_own_code: ClassVar[bool] = False  # for the catalogue: whether it compresses by other means than that or masks
    noisy: ClassVar[bool] = False  # whether --compression_noise acts
    uses_graph: ClassVar[bool] = True
    uses_weights: ClassVar[bool] = True  # of its links, so that --mixing_weights acts
    # Besides fixed undirected graphs: "changing" ones, "directed" ones whose W keeps the mean, and "unbalanced" ones.
    also_on: ClassVar[tuple[str, ...]] = ()
    proximal: ClassVar[bool] = False  # whether its `step` applies `gradient.prox`, so that it minimises f + r
    # Which attacks and aggregators it takes: it reads WZ ("mixed"), other "sums" over neighbours, or single "links".
    reads: ClassVar[str] = "mixed"
    reads_samples: ClassVar[bool] = False  # whether it asks for more than mini-batch gradients, which privacy forbids
    is_synchronous: ClassVar[bool] = True
    is_periodic: ClassVar[bool] = False  # whether it goes by the simulated clock even where nothing else takes time
    under_churn: ClassVar[bool] = False  # whether it has a rule for nodes that leave and return; not inherited
    runner: ClassVar[str] = "gossip"  # which of pcode/runners carries it out
    # The memory of state is measured after `start`. Only state that appears later needs declaring: in all, so many
    rows_kept: ClassVar[int] = 0  # matrices the size of X,
    link_rows_kept: ClassVar[int] = 0  # so many with a row for each end of each link,
    sample_rows_kept: ClassVar[int] = 0  # and so many with a row for each sample of each node.
    search_space: ClassVar[dict[str, Range]] = {}  # what `pcode tune` varies besides the step size
    auto_values: ClassVar[dict[str, Rule]] = {}  # how `auto` is worked out, where the common rules do not hold
    # Flags under which the shared checks run it, a dict for each of its forms.
    examples: ClassVar[tuple[dict[str, Any], ...]] = ({},)


class Algorithm(Method, ABC):
    """An update rule, written for the rows of any block of nodes.

    Its settings are typed fields, which become flags, and a field `direction` receives the local optimizer. Its state
    is the attributes that `start` creates, which checkpoints save. pcode sets `network`, `progress` and `layout`.

    A class with a constructor gets no fields and no call of `start`. The constructor may ask for `x`, `network`,
    `direction`, `progress` and `layout`, every other argument is a flag, and all its attributes are saved.
    """

    tracker: Rows | None = None  # if set, its spread over the nodes is logged

    def start(self, x: Rows) -> None:
        """Create the state, given the starting rows."""

    @abstractmethod
    def step(self, x: Rows, gradient: Oracle, lr: Rate) -> None:
        """One iteration, changing `x` in place."""

    def measured(self, *args: Any, **kwargs: Any) -> Mapping[str, Any]:
        """Further columns, at each evaluation. It may ask for `x`, `gradient` and `optimum`, which is x* or None.

        Nothing that it calls is counted or changes the run. Of a number, rank 0's is logged. A value for each node
        is logged as mean_NAME, and its largest as worst_NAME.
        """
        return {}

    def gather_state(self) -> None:
        """Before a checkpoint: bring into attributes any state that lives elsewhere."""

    def scatter_state(self) -> None:
        """After a resume: the reverse."""


@dataclass(frozen=True)
class Variant:
    """Another method, which a name stands for under a condition on flags or the `CIRCUMSTANCES`."""

    method: Callable[..., Any]
    applies: Callable[..., object]


class Algorithms(Registry[Any]):
    takes_any_spelling = True

    def __init__(self) -> None:
        super().__init__("optimizer", ("x", "network", "direction", "progress", "layout"))
        self._variants: dict[Any, list[Variant]] = {}

    def variant(self, of: type[Algorithm], when: Callable[..., object]) -> Callable[[Factory], Factory]:
        """Decorate a class that takes the place of `of` when the function, of the flags that it names, is true."""

        def add(method: Factory) -> Factory:
            self._variants.setdefault(of, []).append(Variant(method, when))
            return method

        return add

    def forms(self, name: str) -> list[Any]:
        return [self[name], *(variant.method for variant in self._variants.get(self[name], ()))]

    def form(self, name: str, offered: Mapping[str, Any]) -> Any:
        """The class that the name stands for under these flags, with the `topology` among them."""
        variants = self._variants.get(self[name], ())
        return next((each.method for each in variants if call_with(each.applies, offered)), self[name])

    def idle_flags(self, name: str, offered: Mapping[str, Any]) -> set[str]:
        """Those of the name's other forms alone."""
        deciding = {flag for each in self._variants.get(self[name], ()) for flag in arguments_of(each.applies)}
        return set(self.settings_of(name)) - set(_own_arguments(self.form(name, offered))) - deciding

    def meanings(self, name: str) -> dict[str, str]:
        """What its fields say of their flags."""
        return {
            flag: each.meaning
            for form in self.forms(name)
            if has_fields(form)
            for flag, each in settings_of(form).items()
        }

    def arguments(self, name: str) -> dict[str, inspect.Parameter]:
        arguments = dict(_own_arguments(self[name]))
        for variant in self._variants.get(self[name], ()):
            deciding = {flag: each for flag, each in arguments_of(variant.applies).items() if flag not in CIRCUMSTANCES}
            arguments |= deciding | _own_arguments(variant.method) | arguments
        return arguments

    def build(self, name: str, offered: Mapping[str, Any]) -> Algorithm:
        """`offered` holds the flags, and what pcode supplies."""
        flags = {**offered, **self._find(name)[1]}
        form = self.form(name, flags | {"topology": flags["network"].topology})
        algorithm = configure(form, flags) if has_fields(form) else call_with(form, flags)
        require(isinstance(algorithm, Algorithm), f"--optimizer {name} must be a pcode.Algorithm.")
        if has_no_constructor(form):
            for part in (algorithm, *groups_of(algorithm)):
                part.network, part.progress, part.layout = flags["network"], flags["progress"], flags["layout"]
        if has_fields(form):
            algorithm.start(flags["x"])
        return algorithm


algorithms = Algorithms()


def trait(algorithm: str, name: str) -> Any:
    """What an algorithm declares of itself. One that is registered as a function has the defaults."""
    return getattr(algorithms[algorithm], name, getattr(Method, name))


def is_proximal(algorithm: str) -> bool:
    """A subclass with a step of its own must say so anew, or it would silently ignore r."""
    classes = [base for base in getattr(algorithms[algorithm], "__mro__", ()) if {"proximal", "step"} & set(vars(base))]
    return bool(vars(classes[0] if classes else algorithms[algorithm]).get("proximal"))


def takes_churn(algorithm: str) -> bool:
    return is_built_in(algorithms[algorithm]) and bool(vars(algorithms[algorithm]).get("under_churn"))


def steps_in_lockstep(algorithm: str) -> bool:
    """Whether every rank holds a block of nodes, and takes each step with the others."""
    return trait(algorithm, "is_synchronous") and trait(algorithm, "runner") == "gossip"


@functools.lru_cache(maxsize=512)
def _own_arguments(form: Any) -> dict[str, inspect.Parameter]:
    if not has_fields(form):
        return arguments_of(form)
    return {
        flag: inspect.Parameter(flag, inspect.Parameter.KEYWORD_ONLY, default=each.default, annotation=each.annotation)
        for flag, each in settings_of(form).items()
    }
