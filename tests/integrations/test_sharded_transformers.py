"""Models of `transformers` and `peft`, and the recipe for them, sharded over two workers."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import samplewise as sw
from samplewise.integrations.huggingface import objective, save_pretrained
from samplewise.parallel.pending import is_pending
from samplewise.parallel.sharded.building import Builder
from tests.integrations.hub import tiny
from tests.integrations.test_huggingface import PADDED, examples_with
from tests.parallel.forks import on_workers
from tests.recipes.tiny import dpo, llm
from tests.support import assert_same, cli, weights_of

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

CASES = ["lora", "tied", "meta"]


def fine_tune(root, case, shard):
    sw.setup(0, device="cpu")
    with torch.device("meta" if case == "meta" else "cpu"):
        model = (
            tiny("CausalLM", "gpt2", n_layer=2) if case == "tied" else tiny("CausalLM", "llama", num_hidden_layers=2)
        )
    model.double().train().activation_checkpointing_enable({"use_reentrant": False})
    if case == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
    data = sw.Batches(examples_with("tokens"), 6, 2, collate=PADDED)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.1, momentum=0.9)
    trainer = sw.Trainer(model, objective, optimizer, run_dir=root / case, shard=shard or case == "meta")
    trainer.fit(data, until="3 steps", validation=data)
    save_pretrained(trainer, root / f"{case}-out")
    with trainer.evaluating():
        prompt, length = torch.tensor([[5, 6]]), 3 + 2 * trainer.workers.rank
        return model.generate(input_ids=prompt, min_new_tokens=length, max_new_tokens=length)[0, :5].tolist()


def run_all(root, flags, shard):
    texts = [fine_tune(root, case, shard) for case in CASES]
    flags = [*flags, *["--shard"] * shard, "--micro-batch", 2, "--until", "2 steps"]
    for run, precision in {"llm": "fp32", "narrow": "bf16"}.items():
        cli("train", "llm", *flags, "--precision", precision, "--run", root / run)
    return texts, [cli("eval", root / run, "--json").out for run in ("llm", "narrow")]


def prefer(root, flags, layouts):
    """Train a step in each layout. Return the scores, and whether each model came to the sharding unread."""
    stock, unread = Builder.build, []

    def build(builder, *arguments):
        unread.append(all(map(is_pending, builder._model.model.layers.parameters())))
        stock(builder, *arguments)

    with mock.patch.object(Builder, "build", build):
        for steps, layout in enumerate(layouts, 1):
            cli("train", "dpo", *flags, *layout, "--until", f"{steps} steps", "--run", root / "dpo")
        return json.loads(cli("eval", root / "dpo", "--json", *layouts[0]).out or "{}"), unread


def on_two_workers(root, flags, pairs):
    layouts = ["--tensor-parallel", 2, "--replicas", 1], ["--tensor-parallel", 1, "--replicas", 2, "--offload"]
    return run_all(root, flags, True), prefer(root, pairs, layouts)


@pytest.fixture(scope="module")
def all_runs(tmp_path_factory):
    flags, _ = llm.make(root := tmp_path_factory.mktemp("sharded"))
    pairs, _ = dpo.make(tmp_path_factory.mktemp("pairs"))
    del pairs[pairs.index("--lora") : pairs.index("--batch")]  # so that the reference is a second model
    pairs += ["--micro-batch", 1, "--precision", "fp32"]
    alone = run_all(root / "1", flags, False), prefer(root / "1", pairs, [[], []])
    return root, alone, on_workers(2, on_two_workers, root / "2", flags, pairs)


@pytest.fixture(scope="module")
def runs(all_runs):
    root, alone, workers = all_runs
    return root, alone[0], [each[0] for each in workers]


def stored_in(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


@pytest.mark.parametrize("case", CASES)
def test_the_run_and_what_it_saves_are_those_of_one_process(runs, case):
    one, two = (runs[0] / count for count in "12")
    assert_same(weights_of(two / case), weights_of(one / case))
    assert_same(*(stored_in(each / f"{case}-out") for each in (two, one)))


def test_workers_may_generate_texts_of_different_lengths(runs):
    _, (expected, _), workers = runs
    assert [texts for texts, _ in workers] == [expected] * 2


def test_the_recipe_trains_evaluates_and_exports(runs):
    root, (_, expected), ((_, scores), _) = runs
    for found, wanted, tolerance in zip(scores, expected, (1e-4, 1e-2), strict=True):
        assert json.loads(found) == pytest.approx(json.loads(wanted), rel=tolerance)
    for count in "12":
        cli("export", root / count / "llm")
    assert len([*(root / "2/llm/export").glob("model-*.safetensors")]) > 1
    torch.testing.assert_close(stored_in(root / "2/llm/export"), stored_in(root / "1/llm/export"), rtol=0, atol=1e-4)
    assert transformers.AutoModelForCausalLM.from_pretrained(root / "2/llm/export").config.model_type == "llama"


def test_dpo_loads_both_models_in_pieces_and_resumes_in_another_layout(all_runs):
    root, (_, (expected, _)), workers = all_runs
    assert workers[0][1][0] == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert [unread for _, (_, unread) in workers] == [[True] * 6] * 2
    cli("export", root / "2/dpo")
    torch.testing.assert_close(stored_in(root / "2/dpo/export"), weights_of(root / "1/dpo"), rtol=0, atol=1e-4)
