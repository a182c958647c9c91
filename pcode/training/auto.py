"""Flags that are `auto`: which ones, and their values once the model, and so the compressor's δ, is known."""

import math
from dataclasses import replace
from typing import Any, TypeVar

from pcode.errors import InputError, require
from pcode.optim import algorithms
from pcode.optim.auto import COMMON_RULES, UNKNOWN_QUALITY, Rule, Scales, is_strong
from pcode.optim.settings import configure, groups_of, has_random_links, settings_of
from pcode.parameters import FLAGS
from pcode.parameters.reading import AUTO, takes_auto
from pcode.registry import is_built_in
from pcode.training.method import MethodPlan, declared_flags

AnyPlan = TypeVar("AnyPlan", bound=MethodPlan)


def with_auto(plan: AnyPlan) -> AnyPlan:
    """Settle what needs no model. The flags that may depend on one are left `open`."""
    extras = declared_flags(plan.parts)
    asked = {
        name for name, value in plan.settings if isinstance(value, str) and value == AUTO and takes_auto(name, extras)
    }
    plan = _with(plan, {name: _default(plan, name) for name in asked - plan.used})
    asked &= plan.used
    is_unset = "edge_fraction" in plan.used - plan.given and not plan.settings.one_edge
    if "edge_fraction" in asked or (is_unset and _wants_every_link(plan)):
        plan, asked = _with(plan, {"edge_fraction": 1.0}, are_auto=True), asked - {"edge_fraction"}
    ruled = asked & _rules(plan).keys()
    plan = _with(plan, {name: _without_rule(plan, name) for name in sorted(asked - ruled)}, are_auto=True)
    return replace(plan, open=frozenset(ruled | _in_need(plan, _provisional(plan)) | plan.left_to_model))


def settled(plan: AnyPlan, lr: float, quality: float | None) -> AnyPlan:
    """Return the plan with a number for every flag, to three digits."""
    if not plan.open:
        return plan
    scales, rules = _scales(plan, lr, quality), _rules(plan)
    asked = {name for name in plan.open if getattr(plan.settings, name) == AUTO}
    values = {name: rules[name](scales) for name in asked | (plan.open & _in_need(plan, scales))}
    rounded = {name: value if isinstance(value, int) else float(f"{value:.3g}") for name, value in values.items()}
    return replace(_with(plan, rounded, are_auto=True), open=frozenset())


def for_checks(plan: AnyPlan) -> AnyPlan:
    """Settle the plan as under a typical compressor, for work that comes before there is a model."""
    return settled(plan, plan.settings.lr, _provisional(plan).quality)


def auto_values(plan: MethodPlan, lr: float, quality: float | None) -> dict[str, float]:
    """Return what `auto` would be, for each flag of this run that has a rule."""
    return {name: rule(_scales(plan, lr, quality)) for name, rule in _rules(plan).items()}


def _rules(plan: MethodPlan) -> dict[str, Rule]:
    own = algorithms.settings_of(plan.settings.optimizer).keys() - plan.of_other_forms
    rules = COMMON_RULES | plan.form.auto_values
    return {name: rule for name, rule in rules.items() if name in own}


def _in_need(plan: MethodPlan, scales: Scales) -> set[str]:
    """Return the unset flags whose defaults would be refused, leave the nodes uncoupled, or diverge."""
    if not (unset := (_rules(plan).keys() - plan.given) & plan.used):
        return set()
    flags = plan.settings.offered()
    method = configure(plan.form, flags)
    names = {flag for flag, each in settings_of(plan.form).items() if each.at_zero and flags.get(flag) == 0}
    if is_built_in(plan.form) and plan.topology.n > 1 and is_strong(scales.quality):
        names.add("consensus_stepsize")
    return unset & names.union(*(part.unusable_defaults(scales) for part in (method, *groups_of(method))))


def _wants_every_link(plan: MethodPlan) -> bool:
    """Tell whether the default --edge_fraction, under which no link is active, would fail or leave the nodes alone."""
    forms = algorithms.forms(plan.settings.optimizer) if plan.topology.changes else [plan.form]
    return plan.topology.n > 1 and any(map(has_random_links, forms))


def _provisional(plan: MethodPlan) -> Scales:
    return _scales(plan, plan.settings.lr, UNKNOWN_QUALITY if plan.comm_op else 1.0)


def _scales(plan: MethodPlan, lr: float, quality: float | None) -> Scales:
    settings, own = plan.settings, algorithms.settings_of(plan.settings.optimizer).keys() - plan.of_other_forms
    share = 1 - (settings.compress_ratio or 0) if "compress_ratio" in own else 1.0
    if "one_edge" in own:
        share *= 1 / max(1, plan.topology.n_links) if settings.one_edge else settings.edge_fraction or 1
    return Scales(lr or 1.0, quality, plan.topology, share, plan.auto)


def _without_rule(plan: MethodPlan, name: str) -> Any:
    """Return the flag's default if that is of use, and otherwise the middle of the range in which it is tuned."""
    optimizer = plan.settings.optimizer
    hint = " `pcode compare` and `pcode tune` search for one." if name == "lr" else ""
    is_own = name in algorithms.settings_of(optimizer) and name not in ("lr", "compress_ratio")
    require(is_own, f"--{name} cannot be auto, which is for a method's own settings. Give it a number.{hint}")
    default, span = _default(plan, name), plan.trait("search_space").get(name)
    if not default and getattr(span, "unit", None) == "1":
        return type(span.low)(f"{math.sqrt(span.low * span.high):.{'0f' if isinstance(span.low, int) else '3g'}}")
    if name not in FLAGS and default is None:
        raise InputError(f"--optimizer {optimizer} has no rule for --{name} auto. Give it a number.")
    return default


def _default(plan: MethodPlan, name: str) -> Any:
    argument = algorithms.settings_of(plan.settings.optimizer).get(name)
    if argument and argument.default is not argument.empty:
        return argument.default
    return FLAGS[name].default if name in FLAGS else None


def _with(plan: AnyPlan, values: dict[str, Any], are_auto: bool = False) -> AnyPlan:
    if not values:
        return plan
    auto = plan.auto.union(values) if are_auto else plan.auto
    return replace(plan, settings=plan.settings.model_copy(update=values), auto=auto)
