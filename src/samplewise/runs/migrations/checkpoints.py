"""The state in a checkpoint of an older format version, in today's layout."""

import re
from typing import Any

from torch import Tensor, nn

from samplewise.errors import UserError
from samplewise.runs import encoding
from samplewise.runs.checkpoint_files import Checkpoint, Saved
from samplewise.tensors import model_state, named_parameters


def upgrade(checkpoint: Checkpoint, built: dict[str, Any], model: nn.Module) -> Saved:
    """`built` is the "common" and "learned" state as the script has built it. It stands in for what was not stored."""
    if checkpoint.version > 1:
        return _from_version_2(checkpoint.decoded(), built)
    tensors = dict(checkpoint.tensors)
    state = {name: encoding.decode(_without_csr(part, tensors), tensors) for name, part in checkpoint.state.items()}
    saved = _from_version_1(checkpoint.weights, state["common"], state["workers"])
    for learned in filter(None, (worker.get("learned") for worker in saved.workers)):
        _name_parameters(learned, built["learned"]["optimizers"], model)
    return _from_version_2(saved, built)


def _from_version_2(saved: Saved, built: dict[str, Any]) -> Saved:
    saved.definition["overrides_script_seed"] = True
    saved.common["validation"]["sets"] = {}
    for learned in filter(None, (worker.get("learned") for worker in saved.workers)):
        ours = zip(
            saved.definition["schedulers"],
            built["schedulers"],
            built["learned"]["optimizers"]["first_schedulers"],
            strict=False,
        )
        learned["optimizers"]["first_schedulers"] = [digest if then == now else str(then) for then, now, digest in ours]
    if not saved.common["precision"]:  # only fp16 has a loss scale
        del saved.common["precision"]
    for learned in filter(None, (worker.get("learned") for worker in saved.workers)):
        if "average" in learned:
            outside = 0 if learned["average"].pop("covers_outside") else len(learned["optimizers"]["outside"])
            learned["average"]["excluded"] = [f"(outside the model) {place}" for place in range(outside)]
    return saved


def _without_csr(data: Any, tensors: dict[str, Tensor]) -> Any:
    """Version 1 stored a compressed sparse tensor as a dense or uncompressed one."""
    if isinstance(data, list):
        return [_without_csr(item, tensors) for item in data]
    if isinstance(data, dict) and "csr" in data:
        return encoding.encode(encoding.decode(data["csr"], tensors).to_sparse_csr(), tensors)
    return {kind: _without_csr(each, tensors) for kind, each in data.items()} if isinstance(data, dict) else data


def _name_parameters(learned: dict[str, Any], built: dict[str, Any], model: nn.Module) -> None:
    """Version 1 knew the parameters of the optimizers and of the average only by their order."""
    optimizers, groups = learned["optimizers"], built["first_groups"]
    theirs = [[len(group["params"]) for group in each["optimizer"]["param_groups"]] for each in optimizers["learners"]]
    if len(theirs) == len(groups) and theirs != (sizes := [[*map(len, each)] for each in groups]):
        raise UserError(
            f"the folder holds another run than this one:\n  parameters per group: {theirs} in the run, {sizes} here\n"
            "build the model and the optimizer as the run has them, or train in another folder"
        )
    optimizers |= {"groups": groups, "first_groups": groups, "first_options": built["first_options"]}
    if "average" in learned:
        buffers = {id(buffer) for buffer in model.buffers() if buffer.is_floating_point() and buffer.numel()}
        kept = zip(model_state(model), model.state_dict(keep_vars=True).values(), strict=True)
        names = [name for name, each in named_parameters(model).items() if each.is_floating_point()]
        names += [name for name, each in kept if id(each) in buffers]
        learned["average"]["values"] = dict(zip(names, learned["average"]["values"], strict=False))


def _from_version_1(weights: dict[str, Any], old: dict[str, Any], workers: list[dict[str, Any]]) -> Saved:
    weights = weights | workers[0]["learned"]["extras"]
    shapes = {name: list(each.shape) for name, each in weights.items() if isinstance(each, Tensor)}
    record, renamed = old["standing"], {"block momentum": "local_updates"}
    definition = {renamed.get(name, name.replace(" ", "_")): value for name, value in old["identity"].items()}
    del definition["parameters_per_group"]
    definition |= {"precision": "fp16"} if old["precision"] else {}
    definition["schedulers"] = [None] * len(definition["optimizers"])
    calls = [*record["earlier"], [record["data"], record["until"]]]
    common = {
        "clock": old["clock"],
        "precision": old["precision"],
        "structure": {"first": shapes, "buffers": []},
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
    return Saved(weights, definition, common, [*map(_worker, workers)], old["logs"])


def _worker(old: dict[str, Any]) -> dict[str, Any]:
    own = {"user": old["user"], "generators": old["generators"]}
    if learned := old.get("learned"):
        optimizers = {"learners": [*map(_learner, learned["learners"])], "outside": learned["outside"]}
        own["learned"] = {"weights": learned["model"], "optimizers": optimizers}
        if learned["average"]:
            own["learned"]["average"] = learned["average"] | {"covers_outside": False}
    return own


def _learner(old: dict[str, Any]) -> dict[str, Any]:
    return {"dtypes": [], "ratios": {}, "scheduler": None, "own_samples_at_merge": 0} | old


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
