"""Reading the state in a checkpoint of any format version, in today's layout."""

import re
from typing import Any, NamedTuple

from samplewise.runs import encoding
from samplewise.runs.checkpoint_files import Checkpoint


class Saved(NamedTuple):
    weights: dict[str, Any]
    definition: dict[str, Any]
    common: dict[str, Any]
    workers: list[dict[str, Any]]
    logs: dict[str, int]
    """How long each log was."""


def decode(checkpoint: Checkpoint) -> Saved:
    state = {name: encoding.decode(part, checkpoint.tensors) for name, part in checkpoint.state.items()}
    if "definition" not in state:
        return _from_version_1(checkpoint.weights, state["common"], state["workers"])
    return Saved(checkpoint.weights, state["definition"], state["common"], state["workers"], state["logs"])


def _from_version_1(weights: dict[str, Any], old: dict[str, Any], workers: list[dict[str, Any]]) -> Saved:
    record, renamed = old["standing"], {"block momentum": "local_updates"}
    definition = {renamed.get(name, name.replace(" ", "_")): value for name, value in old["identity"].items()}
    del definition["parameters_per_group"]
    definition |= {"precision": "fp16"} if old["precision"] else {}
    definition["schedulers"] = [None] * len(definition["optimizers"])
    calls = [*record["earlier"], [record["data"], record["until"]]]
    common = {
        "clock": old["clock"],
        "precision": old["precision"],
        "structure": {"first": None, "buffers": []},
        "health": {"skips": {prefix: count for prefix, count in old["skips"].items() if count}, "first_losses": {}}
        | dict.fromkeys(("healthy_checkpoint", "candidate")),
        "progress": {
            "status": record["status"],
            "calls": [{"data": _identity(sentence), "until": until} for sentence, until in calls],
            "position": record["position"],
            "ended_at": record["ended_at"],
            "unfinished": None,
            "micro_size": None,
        },
        "validation": {"metrics": record["validation"], "step": record["validated_at"]}
        | {name: record[name] for name in ("goal", "best", "best_checkpoint")},
        "training": {"means": _means(old["tallies"]), "reported": record["training"]},
        "carried": [worker["carried"] for worker in workers],
        "callbacks": record["callbacks"],
        "seconds": {"total": record["seconds"], **record["time"]},
    }
    return Saved(weights | workers[0]["learned"]["extras"], definition, common, [*map(_worker, workers)], old["logs"])


def _worker(old: dict[str, Any]) -> dict[str, Any]:
    own = {"user": old["user"], "generators": old["generators"]}
    if learned := old.get("learned"):
        optimizers = {"learners": learned["learners"], "outside": learned["outside"]}
        unrecorded = dict.fromkeys(("groups", "first_groups", "first_options"))
        own["learned"] = {"weights": learned["model"], "optimizers": optimizers | unrecorded}
        if learned["average"]:
            own["learned"]["average"] = learned["average"] | {"covers_outside": False}
    return own


def _identity(sentence: str) -> dict[str, Any] | None:
    """Version 1 knew its data by a sentence."""
    size = int(found[0]) if (found := re.search(r"\d+", sentence)) else 0
    if sentence.startswith("a stream"):
        return {"kind": "streams", "elements": size}
    if sentence.startswith("a loader"):
        return {"kind": "loader", "examples": size}
    if size:
        traits = {"shuffled": "shuffled" in sentence, "grouped": "grouped" in sentence}
        return {"kind": "batches", "examples": size} | traits
    return {"kind": "iterable"} if sentence else None


def _means(tallies: dict[str, dict[Any, list[float]]]) -> list[list[Any]]:
    """Version 1 kept a list for each layout: examples, samples, and then a total and a count for each term."""
    means = []
    for prefix, layout, sums in ((prefix, *item) for prefix, tally in tallies.items() for item in tally.items()):
        pairs = zip(sums[2::2], sums[3::2], strict=True)
        for metric, place, terms in layout:
            means.append([prefix, metric, None if place < 0 else place, [next(pairs) for _ in range(terms)]])
    return means
