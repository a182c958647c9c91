"""Settings: the typed fields of an algorithm, which pcode fills from flags."""

import copy
import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pcode.network import Links, Masks, Network
from pcode.registry import arguments_of, is_built_in
from pcode.rows import Layout

NO_DEFAULT = inspect.Parameter.empty
SUPPLIED = ("network", "progress", "layout")
_BASES = ("Configurable", "Method", "Algorithm")


class Progress:
    """How far the run has come. Iterations count from 1."""

    def __init__(self, steps_per_epoch: int) -> None:
        self.iteration = 0
        self.counts_epochs = False  # whether anything has depended on the length of an epoch
        self.steps_per_epoch = steps_per_epoch

    @property
    def epoch(self) -> float:
        self.counts_epochs = True
        return self.iteration / self.steps_per_epoch

    def talks(self, local_step: int, turn_on_local_step_from: int) -> bool:
        """Whether this iteration communicates: every H-th does, and all before the given epoch."""
        return self.iteration % local_step == 0 or (
            turn_on_local_step_from > 0 and self.epoch < turn_on_local_step_from
        )

    def decayed(self, value: float, divisor: float | None, epochs: Sequence[float] | None) -> float:
        """`value`, divided once for each of the epochs that has been reached."""
        return value / divisor ** sum(self.epoch >= epoch for epoch in epochs) if divisor and epochs else value


@dataclass(frozen=True)
class Setting:
    flag: str
    default: Any = NO_DEFAULT
    meaning: str = ""
    annotation: Any = NO_DEFAULT


def setting(default: Any = NO_DEFAULT, meaning: str = "", *, flag: str = "") -> Any:
    """For a field that needs more than a default: a `meaning` for the help, or a `flag` of another name.

    >>> class Mine(Configurable):
    ...     gamma: float = setting(0.3, "How hard the neighbours pull.", flag="pull")
    >>> configure(Mine, {"pull": 0.5}).gamma
    0.5
    """
    return Setting(flag, default, meaning)


class Configurable:
    """Its annotated numbers, words, lists of them and groups are settings. Without a default, the flag's own holds."""

    # pcode sets these before a run starts.
    network: Network
    progress: Progress
    layout: Layout
    _as_configured: dict[str, str]  # the repr of each setting, by which one that a step has changed is known

    def scheduled(self) -> dict[str, float]:
        """Values that change during a run, logged as current_NAME."""
        return {name: value for group in groups_of(self) for name, value in group.scheduled().items()}


class Group(Configurable):
    """Flags that travel together. A field of such a type brings them all."""


class LocalSteps(Group):
    """--local_step and --turn_on_local_step_from."""

    period: int = setting(flag="local_step")
    first_epoch: int = setting(flag="turn_on_local_step_from")

    @property
    def communicates(self) -> bool:
        """Whether this iteration does: every H-th, and all before the first epoch of local steps."""
        return self.progress.talks(self.period, self.first_epoch)


class ConsensusStep(Group):
    """--consensus_stepsize, which --gamma_decay divides at each of --lr_change_epochs."""

    first: float = setting(flag="consensus_stepsize")
    divisor: float | None = setting(flag="gamma_decay")
    epochs: tuple[float, ...] | None = setting(flag="lr_change_epochs")

    @property
    def now(self) -> float:
        return self.progress.decayed(self.first, self.divisor, self.epochs)

    def scheduled(self) -> dict[str, float]:
        return {"consensus_stepsize": self.now}


class RandomLinks(Group):
    """--edge_fraction and --one_edge."""

    edge_fraction: float
    one_edge: bool

    def active(self, ago: int = 0) -> Links:
        """The links of this iteration, or of an earlier one."""
        return self.network.random_links(self.edge_fraction, self.one_edge, ago)


class MaskedLinks(RandomLinks):
    """Random links, each of which drops a random share --compress_ratio of every tensor."""

    compress_ratio: float | None

    def masks(self, shared: bool = True) -> Masks:
        """A fresh mask for each active link; unless `shared`, for each way."""
        return self.active().masked(self.compress_ratio, shared)


Configured = TypeVar("Configured", bound=Configurable)


def has_fields(factory: Any) -> bool:
    """Whether it declares its settings as fields, and not as the arguments of a constructor or a function."""
    if not has_no_constructor(factory):
        return False
    # A class written for 0.1.0 may lack a constructor too. Its annotations and its `start` mean something else.
    start = getattr(factory, "start", None)
    starts = inspect.isfunction(start) and not is_built_in(start) and len(arguments_of(start)) == 2
    reads = attributes_in_code(factory, "LOAD") & set(SUPPLIED)
    return bool(starts or reads or needs_fields(factory) or "direction" in fields_of(factory))


def has_no_constructor(factory: Any) -> bool:
    return inspect.isclass(factory) and issubclass(factory, Configurable) and factory.__init__ is object.__init__


def extends_built_in(owner: type) -> bool:
    return any(is_built_in(base) and base.__name__ not in _BASES for base in owner.__mro__)


def needs_fields(factory: Any) -> bool:
    """Whether it has a field that means nothing beside a constructor: a group, a `setting`, or a built-in's."""
    if not (inspect.isclass(factory) and issubclass(factory, Configurable)):
        return False
    return extends_built_in(factory) or any(
        inspect.isclass(field) or isinstance(getattr(factory, name, None), Setting)
        for name, field in fields_of(factory).items()
    )


def fields_of(owner: type) -> dict[str, Setting | type[Group]]:
    """By attribute. Other annotations, such as those of tensors, describe state."""
    fields: dict[str, Setting | type[Group]] = {}
    for name, annotation in _annotations(owner).items():
        default = getattr(owner, name, NO_DEFAULT)
        declared = next((value for base in owner.__mro__ if isinstance(value := vars(base).get(name), Setting)), None)
        if inspect.isclass(annotation) and issubclass(annotation, Group):
            fields[name] = annotation
        elif declared:  # a subclass may give it another default
            default = declared.default if default is declared else default
            fields[name] = Setting(declared.flag or name, default, declared.meaning, annotation)
        elif name == "direction" or (_is_plain(annotation) and not name.startswith("_")):
            fields[name] = Setting(name, default, annotation=annotation)
    return fields


def settings_of(owner: type) -> dict[str, Setting]:
    """By flag, those of its groups included."""
    settings: dict[str, Setting] = {}
    for field in fields_of(owner).values():
        settings |= {field.flag: field} if isinstance(field, Setting) else settings_of(field)
    return settings


def configure(owner: type[Configured], flags: Mapping[str, Any]) -> Configured:
    """An instance that has its settings, and no state yet."""
    made = owner()
    for name, field in fields_of(owner).items():
        if not isinstance(field, Setting):
            value: Any = configure(field, flags)
        elif (value := flags.get(field.flag)) is None and field.default is not NO_DEFAULT:
            value = field.default
        setattr(made, name, copy.deepcopy(value) if isinstance(value, list) else value)  # a step may change a list
    made._as_configured = {name: repr(value) for name, value in vars(made).items()}
    return made


def unchanged_settings(owner: Any) -> set[str]:
    """The attributes that are no state. The direction is state, as is a setting that a step assigns or has changed."""
    first, now = vars(owner).get("_as_configured", {}), vars(owner)
    names = first.keys() - {"direction"} - (attributes_in_code(type(owner), "STORE") if first else set())
    same = {name for name in names & now.keys() if repr(now[name]) == first[name]}
    groups = {name: now[name] for name in same if isinstance(now[name], Group)}
    moved = {name for name, group in groups.items() if vars(group).keys() - unchanged_settings(group) - set(SUPPLIED)}
    return {"_as_configured", *same} - moved


def groups_of(owner: Configurable) -> Iterator[Group]:
    """With the groups within them."""
    for value in vars(owner).values():
        if isinstance(value, Group):
            yield from (value, *groups_of(value))


def attributes_in_code(owner: type, operation: Literal["STORE", "LOAD"]) -> set[str]:
    """Those that the methods of a user's class assign, or read. Some state exists only once a step has made it."""

    members = (member for base in inspect.getmro(owner) if not is_built_in(base) for member in vars(base).values())
    getters = (member.fget if isinstance(member, property) else member for member in members)
    functions = (inspect.unwrap(member) for member in getters if inspect.isfunction(member))
    return {name for function in functions for name in _attributes_in(function.__code__, operation)}


@functools.lru_cache(maxsize=512)
def _attributes_in(code: CodeType, operation: str) -> set[str]:
    wanted = (f"{operation}_ATTR", f"{operation}_METHOD")
    pairs = [pair for pair in itertools.pairwise(dis.get_instructions(code)) if pair[1].opname in wanted]
    own = {each.argval for before, each in pairs if operation == "LOAD" or not _loads_another(before)}
    return own.union(*(_attributes_in(inner, operation) for inner in code.co_consts if isinstance(inner, CodeType)))


def _loads_another(instruction: dis.Instruction) -> bool:
    """Than `self`, as before `u.requires_grad = False`. Since Python 3.13, one instruction may load two names."""
    name = (
        instruction.argval[-1] if isinstance(instruction.argval, tuple) and instruction.argval else instruction.argval
    )
    return "LOAD" in instruction.opname and name != "self"


@functools.lru_cache(maxsize=512)
def _annotations(owner: Any) -> dict[str, Any]:
    """But for what pcode's base classes declare, such as `sends`, which a subclass may annotate again."""
    annotations, traits = {}, set()
    for base in reversed(owner.__mro__):
        bare = {name: NO_DEFAULT for name, value in vars(base).items() if isinstance(value, Setting)}
        for name, annotation in (bare | inspect.get_annotations(base)).items():
            if is_built_in(base) and base.__name__ in _BASES:
                traits.add(name)
            elif name not in traits:
                annotations[name] = _resolved(annotation, base, name)
    return annotations


def _resolved(annotation: Any, owner: type, name: str) -> Any:
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(annotation, getattr(sys.modules.get(owner.__module__), "__dict__", {}))
    except (NameError, AttributeError, TypeError, SyntaxError):  # it is meant only for the type checker
        default = vars(owner).get(name)
        return NO_DEFAULT if default is None else type(default)


def _is_plain(annotation: Any) -> bool:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _is_plain(parts[0])
    if origin in (Union, UnionType, tuple, list, Sequence):
        return all(part is ... or _is_plain(part) for part in parts)
    return origin is Literal or annotation in (bool, int, float, str, NoneType)
