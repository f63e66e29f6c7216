"""The scores of `eval`."""

import samplewise as sw
from samplewise.recipes._shared.language.rows import group_of
from samplewise.recipes.grpo.rollouts import Group, Player


class Examiner(Player):
    """A player that also gives the interval of the mean reward."""

    def summary(self, groups: list[Group]) -> dict[str, float]:
        own = [(each.rewards.mean(), group_of(each.prompt.row, self._settings.group_by)) for each in groups]
        rewards, names = zip(*sorted(row for share in self._trainer.workers.gather(own) for row in share), strict=True)
        return super().summary(groups) | sw.interval("reward", rewards, groups=names)
