"""What Byzantine nodes do.

An attack returns the rows that one honest node reads in place of its attackers': one for each, or one for all.
It may ask for flags, and by name for

    sent, noise              the attackers' true rows; standard normal numbers of that shape
    own, honest              the reader's row; that row and then its honest neighbours'
    honest_weights           W_ik of those, as a column
    attacker_weights         W_ij of the attackers, as a column

One that is `stacked` serves many readers in a call: each of these then has a further axis, of the readers, just before
that of the entries.

An attack that asks for `targets` returns those that the attackers train on instead, and may ask for `n_classes`, which
is None for real targets.
"""

import torch

from pcode.kernels.mixing import total
from pcode.registry import Registry
from pcode.rows import Rows

OF_THE_NEIGHBOURHOOD = ("own", "honest", "honest_weights", "attacker_weights")
attacks: Registry[torch.Tensor] = Registry("attack", ("sent", "noise", *OF_THE_NEIGHBOURHOOD, "targets", "n_classes"))


@attacks.register("sign_flip", stacked=True, symmetric=True)
def sign_flip(sent: Rows, attack_strength: float) -> Rows:
    """−ε times the true row."""
    return -attack_strength * sent


@attacks.register("gaussian", stacked=True)
def gaussian(sent: Rows, noise: Rows, attack_strength: float) -> Rows:
    """The true row, plus normal noise of deviation ε."""
    return sent + attack_strength * noise


@attacks.register("alie", stacked=True, symmetric=True)
def a_little_is_enough(honest: Rows, attack_strength: float) -> Rows:
    """ε standard deviations below the honest mean (Baruch, Baruch and Goldberg, 2019)."""
    mean = total(honest) / len(honest)
    return mean - attack_strength * (total((honest - mean).square()) / max(1, len(honest) - 1)).sqrt()


@attacks.register("ipm", stacked=True, symmetric=True)
def inner_product_manipulation(honest: Rows, attack_strength: float) -> Rows:
    """−ε times the honest mean (Xie, Koyejo and Gupta, 2020)."""
    return -attack_strength * (total(honest) / len(honest))


@attacks.register("dissensus", stacked=True)
def dissensus(own: Rows, honest: Rows, honest_weights: Rows, attacker_weights: Rows, attack_strength: float) -> Rows:
    """Cancels ε times the pull of the honest neighbours (He, Karimireddy and Jaggi, 2022)."""
    pull, weight = total(honest_weights * (honest - own)), total(attacker_weights)
    return own - attack_strength * torch.where(weight == 0, 0, pull / weight)


@attacks.register("label_flip")
def label_flip(targets: torch.Tensor, n_classes: int | None) -> torch.Tensor:
    """Trains on the class (classes − 1 − y), or on −y for real targets."""
    return -targets if n_classes is None else torch.where(targets < 0, targets, n_classes - 1 - targets)


def changes_labels(attack: str) -> bool:
    return "targets" in attacks.arguments(attack)


def needs_neighbourhood(attack: str) -> bool:
    return not attacks.arguments(attack).keys().isdisjoint(OF_THE_NEIGHBOURHOOD)
