"""The baseline: random forests on what the boxes tell, pooled over time and over the people."""

import numpy as np
import torch

from samplewise.errors import require
from samplewise.recipes.group_activity.examples import Examples, collate
from samplewise.recipes.group_activity.geometry import describe_on_average

_MOST_CLIPS = 5000
_ROWS_PER_TREE = 2000
_BLOCK = 128


def forest_accuracies(training: Examples, scored: Examples) -> dict[str, float]:
    forest = require("sklearn.ensemble", extra="video").RandomForestClassifier
    fitted = _tables(training, stride=-(-len(training) // _MOST_CLIPS))
    accuracies = {}
    for name, (rows, labels) in _tables(scored).items():
        if len(labels) and len(fitted[name][1]):
            model = forest(
                100, min_samples_leaf=5, max_samples=min(len(fitted[name][1]), _ROWS_PER_TREE), random_state=0
            )
            model.set_params(n_jobs=torch.get_num_threads()).fit(*fitted[name])
            model.set_params(n_jobs=1)  # threads would add the votes in any order
            accuracies[f"baseline_{name}_accuracy"] = float(np.mean(model.predict(rows) == labels))
    return accuracies


def _tables(examples: Examples, stride: int = 1) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the rows and the labels of the groups, and of the people whose action is known."""
    clips = Examples(examples.scenes, examples.chosen[::stride], None)
    groups, people, actions = [], [], []
    for start in range(0, len(clips), _BLOCK):
        batch = collate([clips[index] for index in range(start, min(start + _BLOCK, len(clips)))])
        seen = ~batch.boxes[..., 0].isnan()
        own = describe_on_average(batch.boxes, seen).where(seen.any(2, keepdim=True), torch.nan).numpy()
        mean, known = np.nanmean(own, 1), batch.actions.numpy() >= 0
        groups.append(np.c_[mean, np.nanmax(own, 1), np.nanmin(own, 1), np.nanstd(own, 1)])
        people.append(np.c_[own[known], mean[known.nonzero()[0]]])
        actions.append(batch.actions.numpy()[known])
    return {
        "group": (np.concatenate(groups), clips.activities()),
        "person": (np.concatenate(people), np.concatenate(actions)),
    }
