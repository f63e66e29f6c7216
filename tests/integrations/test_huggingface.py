"""The objective gives the model's own loss of the whole batch, however that is split."""

import copy
import math

import pytest
import torch
from torch.nn import functional as F

import samplewise as sw
from samplewise.integrations.huggingface import keeps_documents_apart, objective, save_pretrained
from tests.integrations.hub import tiny
from tests.support import assert_same, assert_same_bits, logged

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

LENGTHS = [3, 9, 4, 7, 12, 2, 5, 8]


def some_ignored(labels, number):
    """The second micro-batch of two has no label at all."""
    return labels.masked_fill((torch.rand(labels.shape) < 0.3) | (number in (2, 3)), -100)


LABELS = {
    "tokens": some_ignored,
    "targets": lambda tokens, number: some_ignored(torch.randint(2, 30, (2 + number,)), number),
    "tags": lambda tokens, number: some_ignored(tokens % 3, number),
    "class": lambda tokens, number: some_ignored(tokens[0] % 3, number),
    "number": lambda tokens, number: torch.randn((), dtype=torch.float64),
    "numbers": lambda tokens, number: torch.randn(3, dtype=torch.float64),
    "classes": lambda tokens, number: (torch.rand(3) < 0.5).double(),
}


def examples_with(labels):
    rows = [torch.randint(2, 30, (length,)) for length in LENGTHS]
    return [
        {"input_ids": row, "attention_mask": torch.ones_like(row), "labels": LABELS[labels](row, number)}
        for number, row in enumerate(rows)
    ]


PADDED = sw.pad(0, 0, -100)


def after_a_step(model, examples, micro_size, collate=PADDED):
    model = copy.deepcopy(model)
    trainer = sw.Trainer(model, objective, torch.optim.SGD(model.parameters(), lr=1.0))
    metrics = trainer.fit(sw.Batches(examples, 8, micro_size, shuffle=False, collate=collate), until="1 step")
    return model.state_dict(), metrics


def after_a_plain_step(model, examples):
    model = copy.deepcopy(model).train()
    loss = model(**PADDED(examples)).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    return model.state_dict(), loss.item()


def assert_is_the_models_own_step(model, examples):
    expected, loss = after_a_plain_step(model, examples)
    (whole, _), (split, metrics) = after_a_step(model, examples, 8), after_a_step(model, examples, 2)
    # Parts of these models compute in float32, whatever their weights.
    torch.testing.assert_close(whole, expected, rtol=0, atol=1e-5)
    torch.testing.assert_close(split, expected, rtol=0, atol=1e-5)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-6)
    return whole, split, metrics


@pytest.mark.parametrize(
    ("head", "architecture", "config", "labels", "metric"),
    [
        ("CausalLM", "gpt2", {}, "tokens", "perplexity"),
        ("CausalLM", "llama", {}, "tokens", "perplexity"),
        ("CausalLM", "gemma2", {}, "tokens", "perplexity"),
        ("CausalLM", "mixtral", {}, "tokens", "perplexity"),
        ("MaskedLM", "bert", {}, "tokens", "perplexity"),
        ("Seq2SeqLM", "t5", {}, "targets", "perplexity"),
        ("TokenClassification", "bert", {"num_labels": 3}, "tags", "accuracy"),
        ("SequenceClassification", "bert", {"num_labels": 3}, "class", "accuracy"),
        ("SequenceClassification", "llama", {"num_labels": 3}, "class", "accuracy"),
        ("SequenceClassification", "bert", {"num_labels": 1}, "number", None),
        ("SequenceClassification", "bert", {"num_labels": 3, "problem_type": "regression"}, "numbers", None),
        ("SequenceClassification", "bert", {"num_labels": 3}, "classes", None),
    ],
)
def test_any_split_gives_the_step_of_the_models_own_loss(head, architecture, config, labels, metric):
    model = tiny(head, architecture, **config).double()
    whole, split, metrics = assert_is_the_models_own_step(model, examples_with(labels))
    assert metrics.keys() == {"loss", metric} - {None}
    if metric == "perplexity":
        assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))
    if architecture in ("gpt2", "bert"):
        assert_same(split, whole)


@pytest.mark.parametrize(
    ("head", "architecture", "labels", "adapter"),
    [
        ("CausalLM", "gpt2", "tokens", peft.LoraConfig(task_type="CAUSAL_LM")),
        ("CausalLM", "llama", "tokens", peft.LoraConfig()),
        ("CausalLM", "llama", "tokens", peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
        ("CausalLM", "llama", "tokens", peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
        ("Seq2SeqLM", "t5", "targets", peft.LoraConfig(task_type="SEQ_2_SEQ_LM")),
        ("SequenceClassification", "bert", "class", peft.LoraConfig(task_type="SEQ_CLS")),
    ],
)
def test_adapters(head, architecture, labels, adapter):
    model = peft.get_peft_model(tiny(head, architecture, num_labels=3), adapter).double()
    assert_is_the_models_own_step(model, examples_with(labels))


def test_a_loss_function_of_the_users_own_is_the_one_used():
    def smoothed(logits, labels, **_):
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.5)

    model = tiny("CausalLM", "gpt2").double()
    model.loss_function = smoothed
    *_, metrics = assert_is_the_models_own_step(model, examples := examples_with("tokens"))
    plain = tiny("CausalLM", "gpt2").double()
    plain.load_state_dict(model.state_dict())
    assert metrics["perplexity"] == pytest.approx(math.exp(plain(**PADDED(examples)).loss.item()), rel=1e-6)


def test_labels_that_are_already_shifted():
    model, batch = tiny("CausalLM", "gpt2"), PADDED(examples_with("tokens"))
    expected = model(**batch).loss.item()
    batch["shift_labels"] = F.pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
    assert float(objective(model, batch)["loss"]) == pytest.approx(expected)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "bloom", "mamba"])
@pytest.mark.parametrize("micro_size", [8, 3])
def test_flattened_batches_give_the_step_of_padded_ones(architecture, micro_size):
    model, examples = tiny("CausalLM", architecture).double(), examples_with("tokens")
    flattened, _ = after_a_step(model, examples, micro_size, transformers.DataCollatorWithFlattening())
    torch.testing.assert_close(flattened, after_a_plain_step(model, examples)[0], rtol=0, atol=1e-5)


def test_looking_for_leaks_is_not_misled_by_dropout_and_draws_no_random_number():
    model, before = tiny("CausalLM", "gpt2", resid_pdrop=0.5).train(), torch.get_rng_state()
    assert keeps_documents_apart(model)
    assert_same_bits(torch.get_rng_state(), before)


@pytest.mark.parametrize("micro_size", [8, 2])
def test_the_load_balancing_loss_of_experts_is_that_of_the_whole_batch(micro_size):
    model = tiny("CausalLM", "mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    examples = examples_with("tokens")
    expected, loss = after_a_plain_step(model, examples)
    weights, metrics = after_a_step(model, examples, micro_size)
    torch.testing.assert_close(weights, expected)
    assert metrics["loss"] == pytest.approx(loss)
    balance = model(**PADDED(examples)).aux_loss.item()
    assert math.log(metrics["perplexity"]) == pytest.approx(loss - 0.5 * balance, rel=1e-5)


def test_mistakes():
    model, batch = tiny("CausalLM", "gpt2"), PADDED(examples_with("tokens"))
    with pytest.raises(sw.UserError, match="has only input_ids; give a dict with 'labels'"):
        objective(model, {"input_ids": batch["input_ids"]})
    with pytest.raises(sw.UserError, match="Linear is not a transformers model"):
        objective(torch.nn.Linear(1, 1), batch)
    with pytest.raises(sw.UserError, match=r"BertForPreTraining gives no logits.*sw.Mean"):
        objective(tiny("PreTraining", "bert"), batch)


@pytest.mark.parametrize("average", [None, "2 steps"])
@pytest.mark.parametrize("adapter", [False, True])
def test_from_pretrained_loads_the_best_weights_and_the_run_goes_on_unchanged(adapter, average, tmp_path):
    tiny("CausalLM", "gpt2").save_pretrained(tmp_path / "base")
    train, valid = (sw.Batches(examples_with("tokens"), 8, collate=PADDED) for _ in range(2))

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    def trained(run):
        sw.setup(0)
        model = peft.get_peft_model(base(), peft.LoraConfig()) if adapter else base()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
        trainer = sw.Trainer(model, objective, optimizer, run_dir=tmp_path / run, average=average)
        return trainer, trainer.fit(train, until="8 steps", validation=valid)

    (trainer, last), (undisturbed, _) = trained("run"), trained("other")
    save_pretrained(trainer, tmp_path / "out")
    if adapter:
        loaded = peft.PeftModel.from_pretrained(base(), tmp_path / "out")
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    best = min(line["metrics"]["loss"] for line in logged(tmp_path / "run") if line["split"] == "validation")
    assert sw.Trainer(loaded, objective).evaluate(valid)["loss"] == best < last["loss"]

    for each in (trainer, undisturbed):
        each.fit(train, until="10 steps", validation=valid)
    assert_same_bits(trainer.model.state_dict(), undisturbed.model.state_dict())
    assert trainer.evaluate(valid) == undisturbed.evaluate(valid)


def test_saving_a_part_of_the_model_with_no_run_folder(tmp_path):
    both = torch.nn.ModuleDict({"policy": tiny("CausalLM", "gpt2"), "head": torch.nn.Linear(1, 1)})
    optimizer, data = torch.optim.Adam(both.parameters()), sw.Batches(examples_with("tokens"), 8, collate=PADDED)
    trainer = sw.Trainer(both, lambda both, batch: objective(both.policy, batch), optimizer, average="2 steps")
    trainer.fit(data, until="3 steps")
    with pytest.raises(sw.UserError, match="pass as model="):
        save_pretrained(trainer, tmp_path)
    save_pretrained(trainer, tmp_path, model=both.policy)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert sw.Trainer(loaded, objective).evaluate(data) == trainer.evaluate(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_base_resumes_and_gives_its_best_weights(bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny("CausalLM", "llama", hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")
    options = {
        "quantization_config": transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}),
        "device_map": "cpu",
    }
    data = sw.Batches(examples_with("tokens"), 8, collate=PADDED)
    for until in ("2 steps", "4 steps"):
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", **options)
        model = peft.get_peft_model(base, peft.LoraConfig())
        optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=0.01)
        trainer = sw.Trainer(model, objective, optimizer, run_dir=tmp_path / "run")
        trainer.fit(data, until=until, validation=data, best="max loss")
    save_pretrained(trainer, tmp_path / "out")
    trainer.load_best()
    first = next(line["metrics"] for line in logged(tmp_path / "run") if line["split"] == "validation")
    assert trainer.evaluate(data) == first and (tmp_path / "out/adapter_model.safetensors").exists()
