from typing import Annotated, Literal

from pydantic import Field

from pcode.parameters.declare import Fraction, Group, Natural, Naturals, NonNegative, Positive, Text, flag, part_flag


def _is_private(settings: "PrivacyFlags") -> bool:
    return settings.dp_clip is not None


class NonsmoothFlags(Group):
    """Non-smooth terms"""

    l1_penalty: NonNegative = flag(0.0, "λ: adds λ‖x‖₁ to the objective, batch-norm tensors aside.")
    constraint: Literal["nonnegative", "box", "l2_ball", "simplex"] | None = flag(None, "A set that x must lie in.")
    constraint_radius: Positive = flag(
        1.0,
        "R: each |x_k| ≤ R in the box, ‖x‖ ≤ R in the ball, and Σx = R on the simplex.",
        when=lambda s: s.constraint not in (None, "nonnegative"),
    )


class ByzantineFlags(Group):
    """Byzantine nodes"""

    byzantine_ids: Naturals | None = flag(None, "The attackers, such as 2,5. Scores are over the other nodes.")
    attack: Text | None = flag(None, "What they do (see `pcode list`).", when=lambda s: s.byzantine_ids)
    attack_strength: NonNegative = part_flag(1.0, "ε of the attack.")
    aggregator: Text = flag("mean", "How a node combines its neighbours' messages (see `pcode list`).")
    trim_count: Natural = part_flag(1, "b: how many attackers a robust aggregator expects among the neighbours.")
    clip_radius: Positive | None = part_flag(None, "clipped_gossip: τ. Unset: the (b + 1)-th largest distance.")


class PrivacyFlags(Group):
    """Differential privacy"""

    dp_clip: Positive | None = flag(None, "C: caps the norm of each sample's gradient, and turns privacy on.")
    dp_noise_multiplier: NonNegative = flag(1.0, "σ: the noise on a batch's sum has deviation σC.", when=_is_private)
    dp_delta: Annotated[Fraction, Field(gt=0, lt=1)] = flag(1e-5, "δ of the column epsilon.", "report", _is_private)
