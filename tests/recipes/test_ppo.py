import csv
import json
import shutil
import sys

import numpy as np
import pytest
import torch

from samplewise.recipes.ppo import Settings, estimate_advantages, objective
from samplewise.recipes.ppo.environment import DEFAULT_EPISODE_LIMIT, Environment
from samplewise.recipes.ppo.model import Agent, RunningScale
from samplewise.recipes.ppo.rollouts import Rollout
from tests.recipes.tiny import ppo as tiny
from tests.support import assert_same_bits, cli, logged, weights_of

gymnasium = pytest.importorskip("gymnasium")
spaces = gymnasium.spaces

SMALL = (*tiny.SMALL, "--validate-every", "2 epochs")
PENDULUM = ("--env", "Pendulum-v1", "--micro-batch", 16)


class Corridor(gymnasium.Env):
    """Pays 1 for each action, and shows the time. It insists on valid actions."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Box(0, np.inf, [1])
    action_space = spaces.Discrete(2)

    def __init__(self, length=7, render_mode=None, **attributes):
        vars(self).update(attributes, length=length, render_mode=render_mode)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        return self.observe(), self.pay(), self.time == self.length, False, {}

    def observe(self):
        return np.array([self.time], np.float32)

    def pay(self):
        return 1.0

    def render(self):
        return np.full((4, 4, 3), 30 * self.time, np.uint8)


@pytest.fixture
def register():
    def register_corridor(**attributes):
        gymnasium.register("Corridor-v0", lambda **options: Corridor(**attributes, **options), disable_env_checker=True)
        return "Corridor-v0"

    yield register_corridor
    gymnasium.registry.pop("Corridor-v0", None)


def train(run, *flags, epochs=4, status=0):
    return cli("train", "ppo", "--run", run, "--until", f"{epochs} epochs", *SMALL, *flags, status=status)


def scores(run, *flags):
    return json.loads(cli("eval", run, "--json", *flags).out)


def lines_of(run, *splits):
    return [line for line in logged(run) if line["split"] in splits]


def assert_refused(finished, *words):
    assert finished.err.count("samplewise: error:") == 1
    assert "Traceback" not in finished.err
    for word in words:
        assert word in finished.err


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    run = tmp_path_factory.mktemp("pendulum")
    train(run, *PENDULUM)
    return run


def test_the_defaults_learn_to_balance_the_pole(tmp_path):
    cli("train", "ppo", "--run", tmp_path, "--until", "5 epochs", "--validation-episodes", 1)
    metrics = scores(tmp_path, "--episodes", 5)
    assert list(metrics) == ["return", "return_low", "return_high", "return_deviation", "length", "baseline_return"]
    assert metrics["return"] == metrics["length"] > 200  # random actions last about 22 steps
    assert "return" in json.loads((tmp_path / "summary.json").read_text())["metrics"]


def test_continuous_actions_are_learned_in_the_environments_units(tmp_path, register):
    def step(action):
        return np.zeros(1, np.float32), -1000 * abs(action[0] - 17), True, False, {}

    name = register(action_space=spaces.Box(10, 20, [1]), step=step)
    train(tmp_path, "--env", name, "--lr", 0.01, epochs=16)
    assert scores(tmp_path)["return"] > -500  # the first policy plays 15, and gets -2000


def test_advantages_bootstrap_truncation_but_not_termination():
    # Three environments earn the same. After its second step one goes on, one terminates and one is truncated.
    terminated, truncated = torch.zeros(2, 3, 3, dtype=torch.bool)
    terminated[1, 1] = truncated[1, 2] = True
    rollout = Rollout(None, None, torch.ones(3, 3), None, terminated, truncated)
    advantages = estimate_advantages(rollout, torch.full((3, 3), 2.0), torch.full((3, 3), 10.0), 0.5, 0.5)
    assert advantages.T.tolist() == [[5.25, 5, 4], [3.75, -1, 4], [5, 4, 4]]


@pytest.mark.parametrize(("length", "value"), [(1, 1.0), (None, 2.0)], ids=["terminated", "truncated"])
def test_the_learned_value_looks_past_a_time_limit_only(tmp_path, register, length, value):
    name = register(length=length, observe=lambda: np.zeros(1, np.float32))
    train(tmp_path, "--env", name, "--episode-limit", 1, "--discount", 0.5, "--lr", 0.03, epochs=20)
    agent = Agent(1, [2], [16])
    agent.load_state_dict(weights_of(tmp_path))
    assert agent.value(torch.zeros(1)).item() == pytest.approx(value, abs=0.1)


def test_a_transition_holds_its_episodes_last_observation(register):
    environment = Environment(register(), episode_limit=2)
    environment.reset(0)
    environment.step(np.array([0]))
    last = environment.step(np.array([0]))
    assert (last.observation, last.next_observation, last.terminated, last.truncated) == ([1], [2], False, True)


@pytest.mark.parametrize(
    ("ratio", "advantage", "surrogate"), [(1.1, 1, 1.1), (2, 1, 1.2), (0.5, 1, 0.5), (2, -1, -2), (0.5, -1, -0.8)]
)
def test_the_loss_is_the_clipped_surrogate_with_value_and_entropy_terms(ratio, advantage, surrogate):
    agent = Agent(1, [2], [4])  # at a zero observation, it tosses a coin and expects nothing
    batch = [torch.tensor([value]) for value in ([0.0], [0], float(np.log(0.5 / ratio)), float(advantage), 3.0)]
    loss = objective(Settings(value_weight=0.5, entropy_weight=0.1), agent, batch)["loss"]
    assert loss.item() == pytest.approx(-surrogate + 0.5 * 3**2 - 0.1 * np.log(2), abs=1e-5)


@pytest.mark.parametrize("choices", [[3], [2, 5, 1], [0, 0]])
def test_the_policy_draws_and_judges_as_torchs_distributions_do(choices):
    torch.manual_seed(0)
    agent, seen = Agent(4, choices, [8]).requires_grad_(False), torch.randn(50, 4)
    for parameter in agent.parameters():
        parameter.normal_()
    outputs = agent.actor(seen)
    if all(choices):
        logits = outputs.view(50, len(choices), -1).masked_fill(agent.head.padding, -np.inf)
        expected = torch.distributions.Categorical(logits=logits)
    else:
        expected = torch.distributions.Normal(outputs, agent.head.log_deviation.exp())
    with torch.random.fork_rng():
        actions = torch.from_numpy(agent.frozen(explores=True)(seen.numpy()))
    torch.testing.assert_close(actions, expected.sample())
    torch.testing.assert_close(
        agent.judge(seen, actions), (expected.log_prob(actions).sum(1), expected.entropy().sum(1))
    )
    torch.testing.assert_close(torch.from_numpy(agent.frozen()(seen.numpy())), agent(seen))


def test_a_running_scale_is_that_of_all_its_rows():
    rows, scale = 100 + 5 * torch.randn(50, 2, generator=torch.Generator().manual_seed(0)), RunningScale(2)
    for part in rows.split([1, 30, 19]):
        scale.update(part)
    torch.testing.assert_close((scale.mean, scale.deviation()), (rows.mean(0), rows.std(0, correction=0)))


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_resume_ends_with_the_same_bits(tmp_path, name):
    train(tmp_path / "whole", "--env", name)
    train(tmp_path / "parts", "--env", name, epochs=2)
    assert "warning" not in train(tmp_path / "parts").err
    assert_same_bits(weights_of(tmp_path / "parts"), weights_of(tmp_path / "whole"))
    assert lines_of(tmp_path / "parts", "rollout", "validation") == lines_of(
        tmp_path / "whole", "rollout", "validation"
    )


def test_a_crash_inside_a_round_changes_nothing(tmp_path, register):
    paid = []

    def pay():
        paid.append(1)
        if len(paid) == crash_at:
            raise ConnectionError("the simulator went away")
        return 1.0

    flags, crash_at = ("--env", register(pay=pay), "--checkpoint-every", "1 epoch"), 170
    with pytest.raises(ConnectionError):
        train(tmp_path / "crashed", *flags)
    assert "going on from step 8" in train(tmp_path / "crashed", *flags).err
    train(tmp_path / "whole", *flags)
    assert_same_bits(weights_of(tmp_path / "crashed"), weights_of(tmp_path / "whole"))
    assert logged(tmp_path / "crashed") == logged(tmp_path / "whole")


def test_episodes_that_cannot_be_replayed_start_anew_with_a_warning(tmp_path, register):
    unseeded = np.random.default_rng(0)
    name = register(observe=lambda: unseeded.random(1, np.float32))
    train(tmp_path, "--env", name, epochs=1)
    assert "3 of its 3 episodes start anew" in train(tmp_path, epochs=2).err
    assert lines_of(tmp_path, "rollout")[-1]["metrics"] == {"transitions": 120, "return": 7, "length": 7, "episodes": 6}


def test_two_workers_can_take_over_a_run_and_hand_it_back(tmp_path, pendulum):
    train(tmp_path, *PENDULUM, epochs=1)
    warnings = train(tmp_path, "--workers", 2, epochs=3).err + train(tmp_path).err
    assert "2 workers" in warnings
    assert "warning" not in warnings
    torch.testing.assert_close(weights_of(tmp_path), weights_of(pendulum))
    for ours, theirs in zip(lines_of(tmp_path, "rollout"), lines_of(pendulum, "rollout"), strict=True):
        assert ours["clock"] == theirs["clock"]
        assert ours["metrics"] == pytest.approx(theirs["metrics"])
    validations = [lines_of(run, "validation") for run in (tmp_path, pendulum)]
    assert validations[0][1]["metrics"] == pytest.approx(validations[1][0]["metrics"])


def test_micro_batches_bound_the_forward_pass_and_keep_the_weights(tmp_path, pendulum, monkeypatch):
    sizes = set()

    def watched(settings, agent, batch):
        sizes.add(len(batch[0]))
        return objective(settings, agent, batch)

    monkeypatch.setattr("samplewise.recipes.ppo.objective", watched)
    train(tmp_path, "--env", "Pendulum-v1", "--micro-batch", 10)
    assert sizes == {10, 2, 8}  # of batches of 32 and 28
    torch.testing.assert_close(weights_of(tmp_path), weights_of(pendulum))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-5),
        spaces.MultiDiscrete([[2, 5], [1, 3]], start=[[0, -2], [4, 1]]),
        spaces.MultiBinary([2, 2]),
        spaces.Box(np.float32([[0, -np.inf], [-np.inf, 0.1]]), np.float32([[np.inf, 1], [np.inf, 0.3]])),
        spaces.Box(0, 9, [2], np.int64),
        spaces.Box(0, 1, []),
    ],
    ids=lambda space: type(space).__name__,
)
def test_every_kind_of_action_trains_within_its_space(tmp_path, register, space):
    name = register(
        action_space=space,
        observation_space=spaces.Dict(place=spaces.Discrete(3), view=spaces.Box(0, 255, [2, 2], np.uint8)),
        observe=lambda: {"place": 1, "view": np.ones((2, 2), np.uint8)},
    )
    assert "warning" not in train(tmp_path, "--env", name, epochs=1).err
    sevens = dict.fromkeys(("return", "return_low", "return_high", "length", "baseline_return"), 7)
    assert scores(tmp_path) == sevens | {"return_deviation": 0}


def test_an_endless_environment_gets_a_limit(register):
    environment = Environment(register(length=None))
    environment.reset(0)
    endings = [environment.step(np.array([0])).truncated for _ in range(DEFAULT_EPISODE_LIMIT)]
    assert endings.index(True) == DEFAULT_EPISODE_LIMIT - 1


def test_predict_plays_the_episodes_that_eval_scores(tmp_path, pendulum):
    printed = cli("predict", pendulum, "--episodes", 3, "--out", tmp_path / "new" / "steps.csv").out.splitlines()
    rows = list(csv.DictReader((tmp_path / "new" / "steps.csv").read_text().splitlines()))
    assert [line.split("\t")[::2] for line in printed] == [[f"seed {seed}", "length 30"] for seed in range(3)]
    assert sum(float(row["reward"]) for row in rows) / 3 == pytest.approx(scores(pendulum)["return"])
    assert [row["time"] for row in rows if row["truncated"] == "1"] == ["29"] * 3

    np.save(tmp_path / "seen.npy", [[float(row[f"observation{index}"]) for index in range(3)] for row in rows])
    actions = cli("predict", pendulum, tmp_path / "seen.npy").out.split()
    assert list(map(float, actions)) == pytest.approx([float(row["action0"]) for row in rows], abs=1e-6)


def test_predict_films_an_episode(tmp_path, register):
    pillow = pytest.importorskip("PIL.Image")
    train(tmp_path / "run", "--env", register(), epochs=1)
    cli("predict", tmp_path / "run", "--out", tmp_path / "film.gif")
    with pillow.open(tmp_path / "film.gif") as film:
        film.seek(7)
        assert (film.n_frames, film.convert("RGB").getpixel((0, 0))) == (8, (210, 210, 210))


def test_a_run_folder_alone_cannot_import_a_module(tmp_path, pendulum, monkeypatch):
    run, name = tmp_path / "run", "own_envs:Pendulum-v1"
    (tmp_path / "own_envs.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(pendulum, run)
    (run / "config.toml").write_text((run / "config.toml").read_text().replace("Pendulum-v1", name))
    for command in (["eval", run], ["predict", run], ["train", "ppo", "--run", run]):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / command[0]))
        assert_refused(cli(*command, status=2), "config.toml", f"--env {name}")
        assert "own_envs" not in sys.modules
        cli(*command, "--env", name)
        assert sys.modules.pop("own_envs")
    cli("eval", run)  # now that the user has named it


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--env", "CartPol-v1"], ["CartPol-v1", "Did you mean: `CartPole`"]),
        (["--env", "CartPole-v9"], ["CartPole-v9", "v1"]),
        (["--env", "cart pole"], ["cart pole"]),
        (["--env", "absent_module:Env-v0"], ["absent_module", "PYTHONPATH"]),
        (["--env", "envs/mine.py:Env-v0"], ["before its colon"]),
        (["--data", "mnist"], ["--data", "--env"]),
        (["--discount", "1.5"], ["--discount", "0 to 1"]),
        (["--envs", "0"], ["--envs"]),
        (["--max-grad-norm", "0"], ["--max-grad-norm"]),
        (["--schedule", "5 min"], ["--schedule", "wall time"]),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, flags, words):
    assert_refused(train(tmp_path / "run", *flags, status=2), *words)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("attributes", "problem"),
    [
        ({"action_space": spaces.Dict(move=spaces.Discrete(2))}, "actions of the kind Dict"),
        ({"observation_space": spaces.Sequence(spaces.Discrete(2))}, "no fixed size"),
        ({"pay": lambda: np.nan}, "a reward that is not finite"),
        ({"observe": lambda: np.float32([np.inf])}, "an observation that is not finite"),
        ({"observe": lambda: np.float32([1, 2])}, "2 numbers"),
    ],
)
def test_unusable_environments_are_refused(tmp_path, register, attributes, problem):
    assert_refused(train(tmp_path, "--env", register(**attributes), status=2), "Corridor-v0", problem)


@pytest.mark.parametrize(
    ("array", "problem"),
    [(np.zeros((5, 4)), "[rows, 3]"), (np.zeros(3), "[rows, 3]"), ([[0, 0, 0], [0, np.nan, 0]], "row 1")],
)
def test_predict_refuses_wrong_observations(tmp_path, pendulum, array, problem):
    np.save(tmp_path / "seen.npy", array)
    assert_refused(cli("predict", pendulum, tmp_path / "seen.npy", status=2), "seen.npy", problem)


def test_predict_refuses_wrong_options(tmp_path, pendulum):
    assert_refused(cli("predict", pendulum, "--env", "CartPole-v1", status=2), "does not fit")
    assert_refused(cli("predict", pendulum, "--out", tmp_path / "film.mp4", status=2), ".csv", ".gif")
    assert_refused(cli("predict", pendulum, "--episodes", 0, status=2), "--episodes")


def test_a_missing_gymnasium_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    assert_refused(train(tmp_path, status=2), "'control' extra")


def test_eval_plays_the_validation_episodes_again(pendulum):
    best = max(line["metrics"]["return"] for line in lines_of(pendulum, "validation"))
    assert scores(pendulum, "--split", "validation")["return"] == pytest.approx(best)
    assert_refused(cli("eval", pendulum, "--split", "train", status=2), "--split validation or test")


def test_bad_observations_are_listed_or_left_out(pendulum, tmp_path):
    np.save(path := tmp_path / "seen.npy", [[np.nan, 0, 0], [1, 0, 0], [0, np.inf, 0]])
    assert_refused(cli("predict", pendulum, path, status=2), "2 of 3 observations", "row 0", "row 2")
    cli("predict", pendulum, path, "--skip-bad", "--out", tmp_path / "actions.jsonl")
    assert list(json.loads((tmp_path / "actions.jsonl").read_text())) == ["action0"]
