"""Using a trained agent, which takes its likeliest actions: scores, transcripts and films."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import numpy as np

import samplewise as sw
from samplewise.errors import require
from samplewise.formats.arrays import read_npy
from samplewise.formats.bad_items import BadItems
from samplewise.recipes.ppo.environment import Environment, Transition
from samplewise.recipes.ppo.model import Act, Agent
from samplewise.recipes.ppo.settings import PredictOptions, Settings

TEST_SEED = 0
VALIDATION_SEED = 2**29


def blind_return(run: sw.Run[Settings], environment: Environment, seeds: range) -> float:
    """Return the better mean of two policies that see nothing: random actions, and always the middle or first one."""
    choices, returns = np.array(environment.choices), []
    for seed in seeds[run.workers.rank :: run.workers.count]:
        random, own = np.random.default_rng(seed), []
        for is_random in (True, False):
            environment.reset(seed)
            while not environment.is_over:
                action = random.integers(choices) if choices.all() else random.uniform(-1, 1, len(choices))
                environment.step(action * is_random)
            own.append(environment.total_reward)
        returns.append(own)
    return max(map(fmean, zip(*(each for share in run.workers.gather(returns) for each in share), strict=True)))


def score(
    run: sw.Run[Settings],
    agent: Agent,
    environment: Environment,
    first_seed: int,
    episodes: int,
    *,
    bounded: bool = False,
) -> dict[str, float]:
    """Play episodes with consecutive seeds, which the workers take in turn."""
    act, outcomes = agent.frozen(), []
    for seed in range(first_seed + run.workers.rank, first_seed + episodes, run.workers.count):
        environment.reset(seed)
        length = sum(1 for _ in play_out(act, environment))
        outcomes.append((environment.total_reward, length))
    returns, lengths = zip(*(outcome for share in run.workers.gather(outcomes) for outcome in share), strict=True)
    interval = sw.interval("return", returns) if bounded else {}
    return {"return": fmean(returns), **interval, "return_deviation": pstdev(returns), "length": fmean(lengths)}


def play_out(act: Act, environment: Environment) -> Iterator[Transition]:
    while not environment.is_over:
        yield environment.step(act(environment.observation[None])[0])


def _episodes(environment: Environment, options: PredictOptions) -> Iterator[int]:
    """Start each episode, and print its outcome once the caller has played it."""
    for seed in range(options.seed, options.seed + options.episodes):
        environment.reset(seed)
        yield seed
        print(f"seed {seed}\treturn {environment.total_reward:.6g}\tlength {len(environment.actions)}")


def transcript(act: Act, environment: Environment, options: PredictOptions) -> Iterator[list[Any]]:
    observation_names = [f"observation{index}" for index in range(environment.observation_size)]
    yield ["seed", "time", *observation_names, *action_names(environment), "reward", "terminated", "truncated"]
    for seed in _episodes(environment, options):
        for time, (observation, action, reward, _, *endings) in enumerate(play_out(act, environment)):
            yield [seed, time, *observation, *np.ravel(environment.native(action)), reward, *map(int, endings)]


def action_names(environment: Environment) -> list[str]:
    return [f"action{index}" for index in range(len(environment.choices))]


def write_film(act: Act, environment: Environment, options: PredictOptions) -> None:
    assert options.out is not None
    pillow, gymnasium = require("PIL.Image", extra="image"), require("gymnasium", extra="control")
    frames = []
    try:
        for _ in _episodes(environment, options):
            frames.append(pillow.fromarray(environment.inner.render()).quantize())
            frames += [pillow.fromarray(environment.inner.render()).quantize() for _ in play_out(act, environment)]
    except gymnasium.error.DependencyNotInstalled as error:
        raise sw.UserError(f"{environment.name} cannot be filmed: {error}") from error
    options.out.parent.mkdir(parents=True, exist_ok=True)
    milliseconds = max(20, 1000 / (environment.inner.metadata.get("render_fps") or 30))  # viewers play no faster
    frames[0].save(options.out, save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)


def read_observations(files: list[Path], environment: Environment) -> list[np.ndarray]:
    """Return each file's rows that are finite. A file that does not fit counts as one row."""
    bad, arrays = BadItems("observations"), []
    for path in files:
        with bad.catching():
            observations = _flat_observations(path, environment)
            finite = np.isfinite(observations).all(axis=1)
            arrays.append(observations[finite])
            for row in np.flatnonzero(~finite):
                bad.add(f"{path}: row {row}, counted from 0, is not finite; remove or replace it")
    bad.settle(sum(map(len, arrays)) + bad.count)
    return arrays


def _flat_observations(path: Path, environment: Environment) -> np.ndarray:
    array, size = read_npy(path), environment.observation_size
    if array.dtype.kind not in "biuf" or array.shape[1:] not in ((size,), _box_shape(environment)) or not array.ndim:
        raise sw.UserError(
            f"{path} holds {array.dtype} of shape {list(array.shape)}, and {environment.name} needs numbers of shape "
            f"[rows, {size}]; give one observation per row, as gymnasium.spaces.flatten returns it"
        )
    return np.array(array, dtype=np.float32).reshape(-1, size)


def _box_shape(environment: Environment) -> tuple[int, ...] | None:
    """Return the shape of a native observation, if flattening it only changes its shape."""
    space = environment.inner.observation_space
    return space.shape if isinstance(space, require("gymnasium", extra="control").spaces.Box) else None
