from typing import Annotated, ClassVar, Literal

from pydantic import Field

from pcode.parameters.declare import Fraction, Group, Natural, Naturals, NonNegative, Positive, Text, flag, part_flag

Constraint = Literal["nonnegative", "box", "l2_ball", "simplex"]


def _is_private(settings: "PrivacyFlags") -> bool:
    return settings.dp_clip is not None


class NonsmoothFlags(Group):
    """Non-smooth terms"""

    l1_penalty: NonNegative = flag(0.0, "λ: adds λ‖x‖₁ to the objective, batch-norm tensors aside.")
    constraint: Constraint | None = flag(None, "A set that x must lie in.")
    constraint_radius: Positive = flag(
        1.0,
        "R: each |x_k| ≤ R in the box, ‖x‖ ≤ R in the ball, and Σx = R on the simplex.",
        when=lambda s: s.constraint not in (None, "nonnegative"),
    )


class NestedFlags(Group):
    """Min-max and bilevel problems"""

    switches: ClassVar[tuple[str, ...]] = ("arch", "problem")

    y_lr_ratio: Positive = part_flag(1.0, "Multiplies U's columns of y, which gives any method two time scales.")
    v_lr_ratio: Positive | None = part_flag(None, "Bilevel: multiplies U's columns of v. Unset: --y_lr_ratio.")
    y_constraint: Constraint | None = part_flag(None, "Min-max: a set that y must lie in.")
    y_radius: Positive = part_flag(
        1.0,
        "The radius of that set, as --constraint_radius is that of x's.",
        when=lambda s: s.y_constraint not in (None, "nonnegative"),
    )
    eval_hyper: bool = part_flag(
        False,
        "Solve for the best y at the average x, for hyper_objective and hyper_grad_norm. Built-in problems turn it on.",
        "report",
    )


class ByzantineFlags(Group):
    """Byzantine nodes"""

    byzantine_ids: Naturals | None = flag(None, "The attackers, such as 2,5. Scores are over the other nodes.")
    attack: Text | None = flag(None, "What the attackers do (see `pcode list`).", when=lambda s: s.byzantine_ids)
    attack_strength: NonNegative = part_flag(1.0, "ε of the attack.")
    aggregator: Text = flag("mean", "How a node combines its neighbours' messages (see `pcode list`).")
    trim_count: Natural = part_flag(
        1,
        "b: how many attackers a robust aggregator expects among the neighbours.",
        when=lambda s: not (s.aggregator == "clipped_gossip" and s.clip_radius),
    )
    clip_radius: Positive | None = part_flag(None, "clipped_gossip: τ. Unset: the (b + 1)-th largest distance.")


class PrivacyFlags(Group):
    """Differential privacy"""

    dp_clip: Positive | None = flag(None, "C: caps the norm of each sample's gradient, and turns privacy on.")
    dp_noise_multiplier: NonNegative = flag(1.0, "σ: the noise on a batch's sum has deviation σC.", when=_is_private)
    dp_delta: Annotated[Fraction, Field(gt=0, lt=1)] = flag(1e-5, "δ of the column epsilon.", when=_is_private)
    dp_seed: Natural | None = flag(
        None,
        "Makes the noise and the batches repeatable, and so voids the guarantee. Unset: they come from a secret key.",
        when=_is_private,
    )

    @property
    def epsilon_budget(self) -> float | None:
        """Return the ε that a private run may not pass."""
        is_set = _is_private(self) and self.target_metric == "epsilon"  # type: ignore[attr-defined]
        return self.target_value if is_set else None  # type: ignore[attr-defined]
