"""`dpo` and `grpo`: TRL's losses, the same run on any workers, and real learning."""

import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import samplewise as sw
from samplewise.recipes import dpo, grpo
from samplewise.recipes._shared.language import model as models
from samplewise.recipes._shared.language.commands import opened
from samplewise.recipes._shared.language.loading import padding
from tests.manual import blocks
from tests.parallel.forks import on_workers
from tests.recipes import tiny
from tests.recipes.tiny.dpo import pairs
from tests.recipes.tiny.llm import save_model, write_rows
from tests.support import assert_same_bits, cli, logged, weights_of

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

ASK, YES, NO = (
    {"role": role, "content": text} for role, text in [("user", "A"), ("assistant", "B"), ("assistant", "C")]
)


@pytest.fixture(autouse=True)
def _nearby(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(recipe, *flags, run="run", status=0):
    usual, _ = tiny.make(recipe, Path("inputs").resolve())
    return cli("train", recipe, *usual, "--precision", "fp32", *flags, "--run", run, status=status)


def scores(run="run"):
    return json.loads(cli("eval", run, "--json").out)


def gradient(model, loss):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()])])


def assert_alike(model, ours, theirs):
    expected = gradient(model, theirs)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    assert (gradient(model, ours) - expected).norm() < 1e-5 * expected.norm()


def beside_trl(recipe, **settings):
    """Return a run, its encoder, a model that has moved from the starting one, and the usual options of TRL."""
    folder = save_model("model", initializer_range=0.2)
    kept = {"model": folder, "validation_share": 0, "test_share": 0, "precision": "fp32"}
    run = sw.Run(recipe.Settings(data=(Path("rows.jsonl"),), **kept, **settings), Path("run"), resumes=False)
    config, encoder = opened(run)
    encoder.tokenizer.pad_token = encoder.tokenizer.eos_token
    options = {"output_dir": "trl", "use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
    return run, config, encoder, models.starting_model(run, config, encoder), options


def move(model):
    for each in model.parameters():
        each.data += 0.05 * torch.randn_like(each)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("loss", "theirs"), [("dpo", "sigmoid"), ("ipo", "ipo")])
def test_the_loss_of_dpo_is_trls(loss, theirs):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = [row | {side: [YES | {"content": row[side]}] for side in ("chosen", "rejected")} for row in pairs(4)]
    write_rows(Path("rows.jsonl"), rows)
    run, config, encoder, model, options = beside_trl(dpo, loss=loss)
    objective, arguments = dpo.Preference(run, model), trl.DPOConfig(loss_type=theirs, **options)
    peer = trl.DPOTrainer(
        model, args=arguments, train_dataset=datasets.Dataset.from_list(rows), processing_class=encoder.tokenizer
    )
    move(model)
    ours = objective(model, dpo.collate(sw.pad(0, -100), dpo.pairs_of(run, config, encoder).for_training()[0]))[
        "loss"
    ].mean()
    assert_alike(model, ours, peer.compute_loss(model, peer.data_collator([*peer.train_dataset])))


@pytest.mark.filterwarnings("ignore")
def test_the_loss_of_grpo_is_trls():
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    run, _, encoder, model, options = beside_trl(grpo, group=3, updates=2, kl_weight=0.1, temperature=0.8)
    arguments = trl.GRPOConfig(num_generations=3, per_device_train_batch_size=3, temperature=0.8, beta=0.1, **options)
    data = datasets.Dataset.from_list([{"prompt": "a"}])
    peer = trl.GRPOTrainer(model, lambda **_: [], arguments, data, processing_class=encoder.tokenizer)
    peer.current_gradient_accumulation_steps = 1
    prompt, answers = SimpleNamespace(tokens=np.array([0, 5, 6])), [[7, 8, 9, 1], [7, 1], [9, 9, 9]]
    batch = grpo.experience(
        run.settings, [grpo.Group(prompt, answers, [], np.array([1.0, 0.0, 3.0]), [])], sw.pad(0, -100)
    )
    for name in ("at_the_start", "when_drawn"):
        batch[name] = grpo.log_probs(
            model, {key: batch[key] for key in ("input_ids", "labels")}, temperature=0.8
        ).detach()
        move(model)
    given = {
        "prompt_ids": batch["input_ids"][:, :3],
        "prompt_mask": torch.ones(3, 3).long(),
        "completion_ids": batch["input_ids"][:, 3:],
        "completion_mask": (batch["labels"][:, 3:] != -100).long(),
        "advantages": batch["advantages"],
        "ref_per_token_logps": batch["at_the_start"][:, 3:],
        "old_per_token_logps": batch["when_drawn"][:, 3:],
        "num_items_in_batch": torch.tensor(9),
    }
    ours = grpo.objective(run.settings, model, batch)
    assert 0 < float(ours["clipped"]) < 1
    assert_alike(model, ours["loss"].tensor(), peer.compute_loss(model.train(), given))


def test_each_layout_of_pairs_gives_the_same_tokens():
    sharegpt = [
        {"from": {"user": "human", "assistant": "gpt"}[each["role"]], "value": each["content"]}
        for each in (ASK, YES, NO)
    ]
    chats = [
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": "A", "chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"instruction": "A", "input": "", "chosen": "B", "rejected": "C"},
        {"conversations": sharegpt[:1], "chosen": sharegpt[1], "rejected": sharegpt[2]},
    ]
    texts = [
        {"prompt": "the cat", "chosen": " moo", "rejected": " meow"},
        {"chosen": "the cat moo", "rejected": "the cat meow"},
    ]
    write_rows(Path("rows.jsonl"), chats + texts)
    run, config, encoder, *_ = beside_trl(dpo)
    read = [str(pair) for pair in dpo.pairs_of(run, config, encoder).for_training()[0]]
    assert len({*read[:5]}) == len({*read[5:]}) == 1


@pytest.mark.parametrize("loss", ["dpo", "ipo", "simpo"])
def test_dpo_raises_the_held_out_accuracy(loss):
    train("dpo", "--loss", loss, "--schedule", "3 epochs")
    assert scores()["accuracy"] == 1 and scores()["loss"] < scores()["baseline_loss"]


def test_the_micro_batch_changes_only_the_rounding_and_the_reference_sees_each_pair_once(monkeypatch):
    calls, call = [], models.Reference.__call__
    monkeypatch.setattr(models.Reference, "__call__", lambda *given: calls.append(1) or call(*given))
    train("dpo", "--schedule", "2 epochs", "--test-share", 0, "--micro-batch", 4, run="whole")
    assert len(calls) == 40
    train("dpo", "--schedule", "2 epochs", "--test-share", 0, "--micro-batch", 1, run="split")
    torch.testing.assert_close(weights_of("split"), weights_of("whole"), rtol=0, atol=2e-4)


def test_grpo_raises_the_held_out_reward_and_logs_its_answers():
    said = train(
        "grpo", "--schedule", "40 steps", "--lr", 0.03, "--group", 8, "--test-share", 0.3, "--train-embeddings"
    ).err
    assert scores()["reward"] > scores()["baseline_reward"] + 0.5 and "prompt: " in said
    rollout = next(line["metrics"] for line in logged("run") if line["split"] == "rollout")
    assert rollout.keys() == {"reward", "reward_vowels", "spread", "length", "cut_off"}
    page = Path(cli("report", "run").out.strip()).read_text()
    assert "<pre>prompt: " in page and "cut_off" in page


def run_with(arguments):
    cli(*arguments)


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [("dpo", []), ("grpo", ["--updates", 2, "--kl-weight", 0.1]), ("llm", ["--teacher", "inputs/model"])],
)
def test_any_number_of_workers_ends_with_the_same_bits(recipe, flags):
    usual, _ = tiny.make(recipe, Path("inputs").resolve())
    for count in (1, 2, 3):
        options = ["--same-bits", "--micro-batch", 1, "--until", "4 steps", "--run", Path(f"{count}").resolve()]
        on_workers(count, partial(run_with, ["train", recipe, *usual, *flags, *options]))
        assert_same_bits(weights_of(f"{count}"), weights_of("1"))


def test_rewards_are_called_as_trl_calls_them_and_a_failure_loses_nothing():
    source = """
import pathlib

async def asks(prompts, completions, completion_ids, answer, trainer_state, log_metric, **_):
    assert len(prompts) == len(answer) == len(completion_ids) == 3 and completions[0][0]["role"] == "assistant"
    with open("calls", "a") as calls:
        calls.write(".")
    fails = trainer_state.global_step == 4 and pathlib.Path("broken").exists()
    return [float("nan") if fails else each[0] for each in completion_ids]

def abstains(completions, **_):
    return [None] * len(completions)
"""
    Path("own.py").write_text(source)
    rewards = ["--reward", "own.py:asks", "own.py:abstains", "exact", "--reward-weights", 2, 1, 1]
    flags = [*rewards, "--updates", 2, "--until", "6 steps", "--validation-share", 0]
    train("grpo", *flags, run="whole")
    first = next(line["metrics"] for line in logged("whole") if line["split"] == "rollout")
    assert len(Path("calls").read_text()) == 3 * 4 and first["reward"] == pytest.approx(2 * first["reward_asks"])
    Path("broken").touch()
    said = train("grpo", *flags, status=2).err
    assert "prompts.jsonl, line" in said and "the reward asks returned [nan" in said
    Path("broken").unlink()
    assert "going on from step 4" in train("grpo", *flags).err
    assert_same_bits(weights_of("run"), weights_of("whole"))


def test_the_manuals_reward():
    Path("brief.py").write_text(blocks("docs/recipes/post-training.md", "py")[0])
    train("grpo", "--reward", "brief.py:is_brief", "--until", "1 step")
    assert scores()["reward_is_brief"] == 1


def test_a_run_folder_alone_runs_no_reward():
    train("grpo", "--until", "1 step")
    Path("theirs.py").write_text("open('ran', 'w')\ndef vowels(): ...")
    for config in Path("run").glob("*config.toml"):
        config.write_text(config.read_text().replace("inputs/rewards.py", "theirs.py"))
    assert (
        "--reward" in cli("eval", "run", status=2).err
        and "--reward" in cli("train", "grpo", "--run", "run", status=2).err
    )
    cli("predict", "run", "A", "--length", 1)
    assert not Path("ran").exists()


@pytest.mark.parametrize("flags", [["--lora", 2], ["--lora", 2, "--quantize", 4], []], ids=["lora", "qlora", "all"])
def test_each_recipe_starts_from_the_run_before(flags):
    data = {name: tiny.make(name, Path(name).resolve())[0][1] for name in ("llm", "dpo", "grpo")}
    model = save_model("model", hidden_size=64, intermediate_size=64)
    usual = ["--until", "2 steps", "--lr", 0.01, "--cache", "cache"]
    cli("train", "llm", "--model", model, *flags, "--data", data["llm"], *usual, "--run", "1")
    cli("train", "dpo", "--init-from", "1", "--data", data["dpo"], *usual, "--run", "2")
    own = ["--reward", "exact", "--max-new-tokens", 2, "--kl-weight", 1, "--lr", 0]
    cli("train", "grpo", "--init-from", "2", "--data", data["grpo"], *usual, *own, "--run", "3")
    assert scores("2")["baseline_loss"] == pytest.approx(np.log(2), abs=1e-4) != scores("2")["loss"]
    assert_same_bits(weights_of("3"), weights_of("2"))
    cli("export", "3")


@pytest.mark.parametrize(("context", "width"), [(1024, 64), (40, 40), (None, 64)])
def test_padding_for_a_gpu_stays_within_the_context(context, width):
    config = SimpleNamespace(get_text_config=lambda: SimpleNamespace(max_position_embeddings=context))
    tokens, _ = padding(torch.device("cuda"), config)([(torch.ones(39), torch.ones(39))])
    assert tokens.shape == (1, width)
