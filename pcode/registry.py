"""Named parts, built from whichever settings their signatures ask for."""

import functools
import inspect
import os
import re
import sys
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, TypeVar

from pcode import bundled
from pcode.errors import InputError, did_you_mean

Part = TypeVar("Part")
Factory = TypeVar("Factory", bound=Callable[..., Any])


@functools.lru_cache(maxsize=512)
def arguments_of(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        signature = inspect.signature(factory, eval_str=True)
    except NameError:  # a postponed annotation names something that is imported only for the type checker
        signature = inspect.signature(factory)
    return {p.name: p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def call_with(factory: Callable[..., Part], offered: Mapping[str, Any]) -> Part:
    """Call `factory` with the entries of `offered` that it names. An unset entry leaves its own default."""
    chosen = {
        name: offered[name]
        for name, argument in arguments_of(factory).items()
        if name in offered and (offered[name] is not None or argument.default is argument.empty)
    }
    return factory(**chosen)


@dataclass(frozen=True)
class PartInfo:
    """A part may declare these besides its arguments, as keywords of `register`."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # for other flags, when this part is chosen
    problem_class: str = "minimisation"  # A model may also return a min_max, bilevel or manifold Problem.
    # A function of flags. It lists the files in --data_dir that users may edit, each after a label, in reading order.
    files: Callable[..., list[tuple[str, Path]]] = list
    stacked: bool = False  # An attack or an aggregator can serve many readers in one call.
    symmetric: bool = False  # Its result is the same whichever of a neighbourhood's honest nodes is the reader.


class Registry(Generic[Part]):
    """The parts of one kind, by the name that `flag` takes.

    A name may hold numbers in braces: "resnet{depth}" answers to "resnet20" and receives depth=20.
    `supplied` names the arguments that pcode passes itself; every other argument is a setting.
    """

    takes_any_spelling = False
    revision = 0  # This counts the changes to all registries, so that what is read from them can be cached.

    def __init__(self, flag: str, supplied: tuple[str, ...] = ()) -> None:
        self.flag = flag
        self.supplied = supplied
        self._factories: dict[str, Callable[..., Part]] = {}
        self._also: dict[str, tuple[str, ...]] = {}
        self._info: dict[Any, PartInfo] = {}
        self._bundled = bundled.PARTS.get(flag, {})
        self._choose_reader: Callable[[Path], Callable[..., Part]] | None = None

    def register(self, *names: str, also: tuple[str, ...] = (), **info: Any) -> Callable[[Factory], Factory]:
        """Decorate a class or function. Users may register a name again, as re-running a notebook cell does.

        `also` lists what papers call it. Such a name is not taken: it yields to any part that is registered under it.
        """

        def add(factory: Factory) -> Factory:
            for name in names:
                is_reserved = name in self._bundled and not is_built_in(factory)
                if is_reserved or (name in self._factories and is_built_in(self._factories[name])):
                    raise InputError(f"--{self.flag} {name} is built in. Register yours under another name.")
                self._factories[name] = factory
            self._also |= dict.fromkeys(names[:1], also)
            self._info[factory] = PartInfo(**info)
            Registry.revision += 1
            return factory

        return add

    def accept_files(self, choose_reader: Callable[[Path], Callable[..., Part]]) -> None:
        """Let the flag name a file or folder too. The reader that is chosen for it receives it as `path`."""
        self._choose_reader = choose_reader

    def numbers_in(self, name: str) -> dict[str, Any]:
        """Return what the name itself passes to its part, as depth=20 for resnet20."""
        return self._find(name)[1]

    def is_file(self, name: str) -> bool:
        return "path" in self._find(name)[1]

    def info(self, name: str) -> PartInfo:
        return self._info.get(self[name], PartInfo())

    def loaded(self) -> list[str]:
        """List the names, without those of the systems that nothing has asked for yet."""
        return sorted(self._factories)

    def unregister(self, name: str) -> None:
        del self._factories[name]
        self._also.pop(name, None)
        Registry.revision += 1

    def also_called(self, name: str) -> tuple[str, ...]:
        return self._also.get(name, ())

    def registered_name(self, name: str) -> str:
        """Return the name as it was registered, whatever its case or spelling. An unknown one stays as it is."""
        for spelling in (name, name.lower()):
            if spelling in self:
                return spelling
        if not self.takes_any_spelling:
            return name
        own = [each for each in self if _loosely(each) == _loosely(name)]
        matches = own or [each for each, others in self._also.items() if _loosely(name) in map(_loosely, others)]
        return matches[0] if len(matches) == 1 else name

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*self._factories, *self._bundled}))

    def __contains__(self, name: str) -> bool:
        return self._match(name) is not None

    def __getitem__(self, name: str) -> Callable[..., Part]:
        return self._find(name)[0]

    def arguments(self, name: str) -> dict[str, inspect.Parameter]:
        return arguments_of(self[name])

    def settings_of(self, name: str) -> dict[str, inspect.Parameter]:
        """Return the arguments of a part that users set."""
        arguments, from_name = self.arguments(name).items(), self._find(name)[1]
        return {key: argument for key, argument in arguments if key not in self.supplied and key not in from_name}

    def build(self, name: str, offered: Mapping[str, Any]) -> Part:
        factory, from_name = self._find(name)
        return call_with(factory, {**offered, **from_name})

    def _match(self, name: str) -> tuple[Callable[..., Part], dict[str, Any]] | None:
        if name in self._bundled and name not in self._factories:
            bundled.load(self._bundled[name])
        if name in self._factories:
            return self._factories[name], dict.fromkeys(re.findall(r"\{(\w+)\}", name), 0) if "{" in name else {}
        for pattern, factory in self._factories.items():
            if found := re.fullmatch(re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>\\d+)", re.escape(pattern)), name):
                return factory, {key: int(number) for key, number in found.groupdict().items()}
        path = Path(name)
        if self._choose_reader and os.access(name, os.F_OK):
            return self._choose_reader(path), {"path": path}
        return None

    def _find(self, name: str) -> tuple[Callable[..., Part], dict[str, Any]]:
        if found := self._match(name) or self._match(self.registered_name(name)):
            return found
        hint = did_you_mean(name, [*self, *(other for others in self._also.values() for other in others)])
        problem = "is neither a known name nor a file" if self._choose_reader else "is unknown"
        own = " For your own, add --plugin FILE.py." * (self.flag == "optimizer")
        raise InputError(f"--{self.flag} {name} {problem}.{hint} Choose from: {', '.join(self)}.{own}")


def _loosely(name: str) -> str:
    """
    >>> _loosely("CHOCO-SGD") == _loosely("choco_sgd"), _loosely("D²")
    (True, 'd2')
    """
    return re.sub(r"[-‐–_\s]", "", unicodedata.normalize("NFKC", name).casefold())


def is_built_in(factory: Callable[..., Any]) -> bool:
    return getattr(factory, "__module__", "").startswith("pcode.")


def make_package_act_as(package: str, registry: Registry[Any]) -> None:
    """Let a package such as `pcode.datasets` be used as the registry of its parts."""

    methods = {name: getattr(registry, name) for name in ("__iter__", "__contains__", "__getitem__")}
    sys.modules[package].__class__ = type(
        "Package", (ModuleType,), methods | {"__getattr__": registry.__getattribute__}
    )
