"""Settings put into words: what a method sends, and what the problem was."""

from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd

from pcode.plots.columns import BUDGETS
from pcode.plots.series import Series, in_words, order, rivals_among, spell

_SPARSIFIERS = {"compress_top_k": "top", "compress_random_k": "random", "unbiased_random_k": "unbiased random"}
# These methods compress in a way of their own, which no setting names.
_BUILT_IN = {
    "sign_sgd": "sign",
    "ef_sign_sgd": "sign",
    "power_sgd": "low rank",
    "power_gossip": "low rank",
    "swarm_sgd": "lattice codes",
    "fsppd_ef": "masked QSGD",
    "demo": "top-k of a DCT",
    "sparta": "some entries",
}
_SPLITS = {
    "sorted": "sorted by label",
    "random": "split at random",
    "dirichlet": "split by a Dirichlet draw",
}
# These settings change what a ranking means, so the report states them wherever they are in use.
_CONDITIONS = {
    "byzantine_ids": "attackers (numbered {})",
    "attack": "the attack {}",
    "aggregator": "the aggregator {}",
    "bandwidth": "a bandwidth of {} bit/s",
    "uplink": "uplinks of {} bit/s",
    "downlink": "downlinks of {} bit/s",
    "latency": "a latency of {} s",
    "compute_time": "{} s for a gradient",
    "stragglers": "stragglers ({})",
    "message_loss": "a chance of {} that a message is lost",
    "link_failure": "a chance of {} that a link is down",
    "node_failure": "a chance of {} that a node is down",
    "mean_offline": "nodes that leave for {} s on average",
    "dp_clip": "private gradients that are clipped to {}",
}
_NOT_IN_USE = (None, 0, "0.0", "mean")  # A list is recorded as text, so an attacker "0" is not among these.


def compressor_of(values: dict[str, Any]) -> str:
    """Name what a run with these settings sends.

    >>> compressor_of({"comm_op": "compress_top_k+sign", "compress_ratio": 0.9}), compressor_of({"optimizer": "detag"})
    ('top-10% + sign', 'uncompressed')
    """
    ratio, bits = values.get("compress_ratio"), values.get("quantize_level") or values.get("quantize_bits")
    kept = spell(values["compress_k"]) if values.get("compress_k") else f"{100 * (1 - (ratio or 0)):.4g}%"

    def part(name: str) -> str:
        if name in _SPARSIFIERS:
            return f"{_SPARSIFIERS[name]}-{kept}"
        if name in ("quantize_qsgd", "quantize") and bits:
            return f"{spell(bits)}-bit QSGD"
        return f"rank {spell(values.get('compress_rank') or 1)}" if name == "low_rank" else name

    if values.get("comm_op"):
        return " + ".join(map(part, str(values["comm_op"]).split("+")))
    return _BUILT_IN.get(str(values.get("optimizer"))) or (f"random-{kept}" if ratio else "uncompressed")


def sends(some: Iterable[Series]) -> str:
    names = ["nothing" if series.is_silent else compressor_of(run.values) for series in some for run in series.runs]
    names = list(dict.fromkeys(names))
    return " or ".join(names) if len(names) <= 3 else "various"


def labelled(own: list[Series], label: str | None = None) -> str:
    """Add what a method sends to its label, unless the label says so already."""
    label, sent = label or own[0].label, sends(own)
    return label if own[0].is_control or sent.lower() in label.lower() else f"{label} ({sent})"


def joined(words: Iterable[str], conjunction: str = "and") -> str:
    """
    >>> joined(["A"]), joined("ABC", "or")
    ('A', 'A, B or C')
    """
    *first, last = words
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def _with_article(words: str) -> str:
    return f"an {words}" if words.startswith(tuple("aeio")) else f"a {words}"


def problem_in_words(all_series: list[Series]) -> str:
    """Describe the problem and the tuning, as far as the runs recorded them."""
    rivals = rivals_among(all_series)

    def said(name: str, word: Callable[[Any], str] = spell) -> str:
        values = sorted({series.settings.get(name) for series in rivals} - {None}, key=order)
        return joined(map(word, values), "or") if values else ""

    model, data, nodes, graph = said("arch").replace("_", " "), said("data"), said("n_nodes"), said("graph_topology")
    split = said("partition_data", lambda name: _SPLITS.get(name, f"split by the rule {name}"))
    split += f" with α = {alpha}" if split and (alpha := said("dirichlet_alpha")) else ""
    sentences = []
    if nodes:
        trains = f" train {_with_article(model)} model" if model else " train a model"
        where = f" on {_with_article(graph)} graph" * bool(graph)
        on = f" on the {data} data" * bool(data)
        batch = f", in batches of {said('batch_size')}" * bool(said("batch_size") and said("true_gradient") != "True")
        sentences.append(f"The problem: {nodes} nodes{where}{trains}{on}{f', {split}' * bool(split)}{batch}.")
    if used := [name for name in _CONDITIONS if any(each.settings.get(name) not in _NOT_IN_USE for each in rivals)]:
        sentences.append(f"The runs have {joined(_CONDITIONS[name].format(said(name)) for name in used)}.")
    tuned = [series for series in rivals if series.searched]
    if trials := sorted({series.tuned.get("trials") or 0 for series in tuned} - {0}):
        studies = max(len(set(series.studies)) for series in tuned)
        times = f"{studies} times, independently," if studies > 1 else "once,"
        seeds = max(len(series.runs) for series in tuned)
        sentences.append(
            f"For each budget, each method was tuned {times} with up to {trials[-1]} trials, "
            f"and its winners ran on {seeds} new seed{'s' * (seeds > 1)}."
        )
    return " ".join(sentences)


def with_budget_in_words(table: pd.DataFrame) -> pd.DataFrame:
    if "budget" not in table:
        return table
    return table.assign(budget=table["budget"].replace({name: in_words({"budget": name}) for name in BUDGETS}))
