"""Proximal policy optimization on a Gymnasium environment: play, judge the actions, learn from them, and play again.

PPO makes its own data, so it cannot use `fit`. It loops over `trainer.rounds` and calls `trainer.step`, and keeps
schedules, clipping, micro-batches, workers, logs, checkpoints and resume.
"""

from contextlib import closing
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import samplewise as sw
from samplewise.compat import cntk
from samplewise.formats import paths
from samplewise.formats.summary import say_read
from samplewise.formats.tables.writing import write_table
from samplewise.recipes._shared.learners import build_learner
from samplewise.recipes.ppo.deployment import Policy
from samplewise.recipes.ppo.environment import open_environment
from samplewise.recipes.ppo.model import Agent, build_model
from samplewise.recipes.ppo.playing import (
    TEST_SEED,
    VALIDATION_SEED,
    action_names,
    blind_return,
    read_observations,
    score,
    transcript,
    write_film,
)
from samplewise.recipes.ppo.rollouts import Players, Rollout
from samplewise.recipes.ppo.settings import Facts, PredictOptions, Settings

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]


_ORIGINAL_MOMENTA = {
    "momentum": cntk.momentum_schedule_per_sample(0.9),
    "variance_momentum": cntk.momentum_schedule_per_sample(0.999),
}


def train(run: sw.Run[Settings]) -> None:
    settings, rank, count = run.settings, run.workers.rank, run.workers.count
    micro_size = settings.fixed_micro_batch() or -(-settings.batch // count)

    with closing(open_environment(run)) as arena, closing(Players(run)) as players:
        spaces = {"observations": str(arena.inner.observation_space), "actions": str(arena.inner.action_space)}
        say_read(arena.name, {name: " ".join(space.split())[:200] for name, space in spaces.items()})
        agent = build_model(run)
        learner = build_learner(
            settings.optimizer,
            agent.parameters(),
            peak=settings.lr,
            lr=sw.linear(settings.lr, over=settings.schedule, final=settings.lr / 10),
            clip=sw.GlobalNorm(settings.max_grad_norm),
            adam={"eps": 1e-5},
            cntk_options=_ORIGINAL_MOMENTA if settings.preset else None,
        )
        trainer = run.trainer(
            agent,
            partial(objective, settings),
            learner,
            state={"players": players},  # checkpoints hold the episodes that are under way
            epoch_size=settings.envs * settings.horizon * settings.passes,  # an epoch is one round
        )

        for clock in trainer.rounds(
            until=settings.until or settings.schedule,
            validation=lambda: score(run, agent, arena, VALIDATION_SEED, settings.validation_episodes),
            validate_every=settings.validate_every,
            best="return",
            checkpoint_every=settings.checkpoint_every,
        ):
            rollout, progress = players.play(agent)
            trainer.log.scalars(progress, split="rollout")
            batches = sw.Batches(experience(settings, agent, rollout), settings.batch)
            for number in range(settings.passes):
                for batch in batches.epoch(clock.steps + number, seed=settings.seed):
                    micro_batches = list(zip(*(column.split(micro_size) for column in batch), strict=True))
                    trainer.step(*micro_batches[rank::count])


@torch.no_grad()
def experience(settings: Settings, agent: Agent, rollout: Rollout) -> tuple[Tensor, ...]:
    """Return the columns that `objective` takes, with a row per transition, and update the agent's scales."""
    log_probabilities, _ = agent.judge(agent.standardized(rollout.observation), rollout.action)
    values, next_values = agent.value(rollout.observation), agent.value(rollout.next_observation)
    advantages = estimate_advantages(rollout, values, next_values, settings.discount, settings.gae_lambda)
    returns = values + advantages
    # Over the whole rollout: statistics of a micro-batch would make the update depend on the split.
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    agent.observation_scale.update(rollout.observation.flatten(0, 1))
    agent.return_scale.update(returns.flatten())
    # The networks learn in the new scales, which hold for all the passes.
    returns = (returns - agent.return_scale.mean) / agent.return_scale.deviation()
    columns = agent.standardized(rollout.observation), rollout.action, log_probabilities, advantages, returns
    return tuple(column.flatten(0, 1) for column in columns)


def estimate_advantages(
    rollout: Rollout, values: Tensor, next_values: Tensor, discount: float, gae_lambda: float
) -> Tensor:
    """Generalized advantage estimation, on tensors of shape [time, environments].

        error[t]     = reward[t] + discount * value(next_observation[t]) - value(observation[t])
        advantage[t] = error[t] + discount * gae_lambda * advantage[t + 1]

    The sum stops where an episode ends, but only termination makes the next value zero. A truncated episode
    would have gone on, and the value of its last observation stands in for the rewards that were cut off.
    """
    advantages = rollout.reward + discount * next_values * ~rollout.terminated - values
    decays = discount * gae_lambda * ~(rollout.terminated | rollout.truncated)
    for time in reversed(range(len(advantages) - 1)):
        advantages[time].addcmul_(decays[time], advantages[time + 1])
    return advantages


def objective(settings: Settings, agent: Agent, batch: tuple[Tensor, ...]) -> dict[str, Tensor]:
    observations, actions, old_log_probabilities, advantages, returns = batch
    log_probabilities, entropy = agent.judge(observations, actions)
    log_ratio = log_probabilities - old_log_probabilities
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - settings.clip_range, 1 + settings.clip_range)
    surrogate = torch.minimum(ratio * advantages, clipped * advantages)
    value_loss = F.mse_loss(agent.critic(observations).float().squeeze(-1), returns, reduction="none")
    return {
        "loss": settings.value_weight * value_loss - surrogate - settings.entropy_weight * entropy,
        "value_loss": value_loss,
        "entropy": entropy,
        "kl": ratio.detach() - 1 - log_ratio.detach(),
        "clipped": clipped != ratio,
    }


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    settings = run.settings
    if settings.split == "train":
        raise sw.UserError("ppo never plays its training episodes twice; give --split validation or test")
    seed, episodes = (
        (TEST_SEED, settings.episodes) if settings.split == "test" else (VALIDATION_SEED, settings.validation_episodes)
    )
    with closing(open_environment(run)) as environment:
        metrics = score(run, run.load(build_model(run)), environment, seed, episodes, bounded=True)
        return metrics | {"baseline_return": blind_return(run, environment, range(seed, seed + episodes))}


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    with closing(open_environment(run, options.env)) as environment:
        act = run.load(build_model(run)).frozen()
        if options.inputs:
            files = paths.expand(options.inputs, {".npy"}, "arrays of observations")
            actions = [action for rows in read_observations(files, environment) for action in act(rows)]
            native = (list(np.ravel(environment.native(action))) for action in actions)
            write_table(options.out, action_names(environment), native, header=options.out is not None)
        elif not options.is_film:
            names, *rows = transcript(act, environment, options)
            if options.out is not None:
                write_table(options.out, names, rows)
        elif "rgb_array" not in environment.inner.metadata.get("render_modes", ()):
            raise sw.UserError(f"{environment.name} has no render mode 'rgb_array' to film; end --out in .csv")
        else:
            with closing(open_environment(run, options.env, render_mode="rgb_array")) as filmed:
                write_film(act, filmed, options)


def export(run: sw.Run[Settings]) -> sw.Export:
    with closing(open_environment(run)) as environment:
        agent = run.load(build_model(run))
        scale = agent.observation_scale
        return sw.Export(
            Policy(agent, environment),
            inputs={"observations": scale.mean + scale.deviation() * torch.randn(16, environment.observation_size)},
            outputs=["actions"],
            dynamic={"observations": {0: "batch"}},
            instructions=(
                "- Each row of `observations` is `gymnasium.spaces.flatten(env.observation_space, observation)`. "
                "The model normalises it itself.\n"
                "- Each row of `actions` is the likeliest action, flattened, in the environment's own units."
            ),
        )
