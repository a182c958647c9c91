"""A recipe is a folder: a sweep file for each scale, and recipe.yaml with the figures and the claims."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from pcode.errors import InputError, did_you_mean, require
from pcode.parameters.examples import examples_folder
from pcode.parameters.reading import as_list
from pcode.parameters.yaml_file import read_yaml

Scale = Literal["quick", "medium", "paper"]
Names = Annotated[list[str], BeforeValidator(as_list)]
Where = dict[str, str]  # settings, each with the value that runs must have


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Picture(_Section):
    """curves: `y` against the axes `x`. finals: the last `y` against the setting `x`.
    table: the last `y` of the methods labelled "ROW: COLUMN"."""

    title: str
    kind: Literal["curves", "finals", "table"] = "curves"
    x: Names = []
    y: Names
    method: Names = []  # unset: all
    facet: Names = []
    xscale: Literal["linear", "log"] | None = None
    yscale: Literal["linear", "log"] | None = None
    tail: float | None = None  # finals: the mean over this closing share of each run
    ceiling: float | None = None  # of the curves' panels, where a rival that grows would flatten the rest


class Rival(_Section):
    """What a claim compares with. What is unset here is as in the claim."""

    method: Names = []
    where: Where = {}
    at: float | None = None


class Claim(_Section):
    """A bound that must hold for each `method`, against each rival, on each problem that `where` leaves."""

    says: str
    scales: list[Scale] = []  # unset: all
    method: Names
    where: Where = {}
    metric: str
    at: float = 1.0  # the share of the run after which the metric is read
    tail: float | None = None  # or the closing share over which it is averaged
    stretches: int | None = None  # at_most bounds the share of the error that each of so many equal stretches leaves
    floor: float = 0.0  # unless the error is below this by then
    reach: float | None = None  # with `cost`: what was spent on that axis until the metric got here
    cost: str | None = None
    than: Rival | None = None
    paired: bool = False  # the first method meets only the first rival, and so on
    same: str | None = None  # both sides are tuned for, and read at, one budget on this axis
    at_most: float | None = None
    ratio_at_most: float | None = None
    behind_at_most: float | None = None  # the rival's score less the method's, where higher is better

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if [self.at_most, self.ratio_at_most, self.behind_at_most].count(None) != 2:
            raise ValueError("a claim takes one of at_most, ratio_at_most and behind_at_most")
        if (self.than is None) == (self.at_most is None):
            raise ValueError("at_most goes without `than`, and the other bounds need it")
        if (self.reach is None) != (self.cost is None):
            raise ValueError("reach and cost go together")
        if self.same and (self.cost or not self.than):
            raise ValueError("`same` needs `than`, and cannot go with cost")
        if self.stretches and (self.than or self.cost):
            raise ValueError("stretches goes with at_most alone")
        if self.paired and not (self.than and len(self.than.method) == len(self.method)):
            raise ValueError("paired needs as many rivals as methods")
        return self

    @property
    def bound(self) -> float:
        return next(each for each in (self.at_most, self.ratio_at_most, self.behind_at_most) if each is not None)


class Published(_Section):
    """Values by method, and then by as many of the settings `per` as they differ in.

    Each is a number, a range [low, high] or words. With neither `within` nor `factor`, they are no target.
    """

    source: str
    metric: str
    step: int | None = None  # unset: the last
    tail: float | None = None
    height: float | None = None  # if the metric is an axis, where its mark stands
    within: float | None = None  # the error of reading it
    factor: float | None = None  # the same as a ratio
    values: dict[str, Any]

    def of(self, method: str, problem: Sequence[str]) -> Any:
        value = self.values.get(method)
        for each in problem:
            value = value.get(each) if isinstance(value, dict) else value
        return value


class Recipe(_Section):
    folder: Path
    title: str
    source: str
    stand_in: dict[Scale, str] = {}  # what a scale uses in place of the paper's problem
    caveat: str | None = None  # how the paper scale departs from the paper
    per: Names = []  # the settings that pose a problem. All others that vary are tuned
    tuned_by: str = "mean_train_objective"
    columns: Names  # of the table of results
    derive: str | None = None  # a file whose function `derive` adds the paper's own measures to the table of runs
    published: list[Published] = []
    figures: dict[str, Picture]
    claims: list[Claim]

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def scales(self) -> list[Scale]:
        return [scale for scale in get_args(Scale) if (self.folder / f"{scale}.yaml").is_file()]

    def sweep(self, scale: Scale) -> Path:
        require(scale in self.scales, f"{self.name} has no {scale} scale. Use --scale {' or '.join(self.scales)}.")
        return self.folder / f"{scale}.yaml"


def recipes_folder() -> Path:
    return examples_folder() / "papers"


def recipe_names() -> list[str]:
    return sorted(path.parent.name for path in recipes_folder().glob("*/recipe.yaml"))


def find_recipe(name: str) -> Recipe:
    names = recipe_names()
    require(name in names, f"{name} is not a recipe.{did_you_mean(name, names)} See pcode reproduce --list.")
    return read_recipe(recipes_folder() / name)


def read_recipe(folder: Path) -> Recipe:
    path = folder / "recipe.yaml"
    try:
        return Recipe.model_validate({**read_yaml(path), "folder": folder})
    except ValidationError as failure:
        error = failure.errors()[0]
        raise InputError(f"{path}, {'.'.join(map(str, error['loc']))}: {error['msg']}.") from None
