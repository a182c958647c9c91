import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from pcode.parameters.declare import (
    BelowOne,
    Count,
    FilePath,
    Group,
    Natural,
    NonNegative,
    Numbers,
    Positive,
    Positives,
    flag,
)


def _computes(settings: "ClockFlags") -> bool:
    return any(settings.compute_time) or settings.device_file is not None


def has_churn(settings: "ClockFlags") -> bool:
    return bool(settings.availability is not None or settings.mean_online or settings.mean_offline)


def _spells(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        return json.loads(value)
    return value.tolist() if hasattr(value, "tolist") else value


Availability = Annotated[tuple[tuple[Natural, NonNegative, NonNegative], ...] | FilePath, BeforeValidator(_spells)]


class ClockFlags(Group):
    """Simulated network"""

    bandwidth: Positive | None = flag(None, "Bits a second on each link, each way. Unset: no limit.")
    uplink: Positives | None = flag(
        None, "Bits a second that a node's messages share: one value, or one for each node. Unset: no limit."
    )
    downlink: Positives | None = flag(
        None, "Bits a second that a node's incoming messages share, given as for --uplink."
    )
    latency: NonNegative = flag(0.0, "Seconds that a message takes, besides its size over the bandwidth.")
    compute_time: Numbers = flag((0.0,), "Seconds for a mini-batch gradient: one value, or one for each node.")
    device_file: FilePath | None = flag(
        None, "A CSV with a row for each node, and any of the columns compute_time, uplink and downlink."
    )
    stragglers: Natural = flag(0, "How many nodes, from node 0 on, compute slowly.", when=_computes)
    straggler_slowdown: Positive = flag(
        10.0, "Multiplies the stragglers' --compute_time.", when=lambda s: s.stragglers and _computes(s)
    )
    compute_jitter: NonNegative = flag(0.0, "σ of a log-normal factor, of mean 1, on --compute_time.", when=_computes)
    message_loss: BelowOne = flag(0.0, "Probability that a message is lost, and so sent again.")
    link_failure: BelowOne = flag(0.0, "Probability that a link is down, for --failure_length.")
    node_failure: BelowOne = flag(0.0, "Probability that a node is cut off, for --failure_length.")
    failure_length: Count = flag(
        10, "How long a failure lasts, in iterations that communicate.", when=lambda s: s.link_failure or s.node_failure
    )
    availability: Availability | None = flag(
        None, "When nodes are online, in simulated seconds: a CSV with the header node,start,end, or such triples."
    )
    mean_online: Positive | None = flag(None, "Random churn: the mean seconds for which a node stays online.")
    mean_offline: Positive | None = flag(None, "Random churn: the mean seconds for which it stays offline.")
    rejoin: Literal["keep", "neighbours"] = flag(
        "keep", "A node that returns goes on from its own model, or from the mean of its neighbours'.", when=has_churn
    )
