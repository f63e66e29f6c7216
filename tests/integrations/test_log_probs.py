"""The short cuts give the model's own log-probabilities, gradients and distribution."""

import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from benchmarks.architectures import ROWS, batch_of, by_the_model, error, outcome, tiny, with_gradient  # noqa: E402
from samplewise import products  # noqa: E402
from samplewise.integrations.huggingface import attention, distillation, heads, log_probs, sample  # noqa: E402
from samplewise.integrations.huggingface.lean.adapters import without_adapters  # noqa: E402
from samplewise.integrations.huggingface.trees import Tree  # noqa: E402
from samplewise.integrations.huggingface.ways import ways_of  # noqa: E402
from tests.engine import accelerator  # noqa: E402

TREES = ["llama", "gpt2", "gemma2", "gemma3_text", "gpt_oss", "qwen3_moe", "deepseek_v3", "cohere", "granite", "phi3"]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(heads, "_LOGIT_BYTES", {"cpu": 1})
    monkeypatch.setattr(heads, "_FEWEST_TOKENS", 7)
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", 3)


def tokens_computed(model):
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: counts.append(given[0].numel()))
    return counts


@pytest.mark.parametrize("architecture", [*TREES, "bloom", "mamba", "qwen3_next", "jamba"])
def test_unlike_architectures(architecture):
    way, off = outcome(architecture)
    assert way == ("tree" if architecture in TREES else "rows") + ", logits in chunks" and off < 1e-5


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_beginning_once(seed):
    draw = random.Random(seed)
    rows = [draw.choices([1, 256], k=draw.randint(1, 6)) for _ in range(draw.randint(1, 9))]
    tree = Tree([np.array([*zip(row, range(9), strict=False)]) for row in rows])
    assert [tree.tokens[path].tolist() for path in tree.paths] == rows
    assert len(tree.tokens) == len({(*row[: end + 1],) for row in rows for end in range(len(row))})
    assert all(sum(tree.piece_sizes[p] for p in each.pieces) == each.depth + each.size for each in tree.branches)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("targets", [["q_proj", "up_proj"], ["q_proj", "lm_head"]])
def test_adapters_and_activation_checkpointing(reentrant, targets):
    model = peft.get_peft_model(tiny("llama"), peft.LoraConfig(target_modules=targets, init_lora_weights=False)).train()
    batch, trained = batch_of(ROWS), [each for each in model.parameters() if each.requires_grad]
    expected = torch.autograd.grad(by_the_model(model, batch).sum(), trained)
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    log_probs(model, batch).sum().backward()
    torch.testing.assert_close([each.grad for each in trained], [*expected], rtol=1e-4, atol=1e-5)
    assert model.config._attn_implementation == "sdpa"


def test_no_padding_is_computed_and_a_shared_beginning_once_unless_dropout_is_on():
    for rate, expected in (0.0, 14), (0.1, sum(len(row) - 1 for row in ROWS)):
        model = tiny("llama", attention_dropout=rate).train()
        counts = tokens_computed(model)
        log_probs(model, batch_of(ROWS))
        assert counts[-1] == expected


def with_dropout(architecture, **config):
    rates = {name: 0.2 for name in tiny(architecture).config.to_dict() if name.endswith(("dropout", "pdrop"))}
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.3)
    return peft.get_peft_model(tiny(architecture, **rates | config), adapters).train()


def in_padded_rows(model, batch):
    return -model(**batch, use_cache=False).loss * (batch["labels"][:, 1:] != -100).sum()


def assert_draws_as_its_rows(model, batch, *, pads):
    found, counts = [], tokens_computed(model)
    for score in in_padded_rows, log_probs, log_probs:
        model.zero_grad()
        torch.manual_seed(0)
        (values := score(model, batch)).sum().backward()
        found.append([values.sum(), torch.rand(1), *(each.grad for each in model.parameters() if each.requires_grad)])
    torch.testing.assert_close(found[1], found[0], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(found[2], found[1], rtol=0, atol=0)
    assert (counts[-1] == batch["input_ids"].numel()) == pads


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "phi3"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_dropout_has_the_masks_of_the_padded_rows(architecture, reentrant):
    model = with_dropout(architecture)
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    assert_draws_as_its_rows(model, batch_of(ROWS), pads=False)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_under_someone_elses_checkpointing_keeps_its_rows(reentrant):
    model = with_dropout("llama")
    block = model.base_model.model.model.layers[1].mlp
    block.forward = partial(torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=reentrant)
    assert_draws_as_its_rows(model, batch_of(ROWS), pads=True)


def test_noise_keeps_its_rows():
    model = with_dropout("llama")
    model.get_input_embeddings().register_forward_hook(lambda _, __, given: given + 0.1 * torch.randn_like(given))
    assert_draws_as_its_rows(model, batch_of(ROWS), pads=True)


def test_padding_in_front_and_bfloat16():
    model, batch = tiny("gpt2"), {name: each.flip(1) for name, each in batch_of([row[::-1] for row in ROWS]).items()}
    batch["labels"][batch["attention_mask"].cumsum(1) == 1] = -100
    expected = model(**batch).loss.item()
    assert -log_probs(model, batch).sum().item() / (batch["labels"] != -100).sum() == pytest.approx(expected)
    with torch.autocast("cpu", torch.bfloat16):
        narrow = with_gradient(model, log_probs(model, batch))
    assert 0 < error(narrow, with_gradient(model, log_probs(model, batch))) < 0.05


@pytest.mark.parametrize("is_frozen", [False, True])
def test_distillation_is_its_formula(is_frozen):
    model, teacher, batch = tiny("llama"), tiny("gemma2"), batch_of(ROWS)
    model.lm_head.requires_grad_(not is_frozen)
    ours, theirs = (
        each(batch["input_ids"]).logits[:, :-1][batch["labels"][:, 1:] != -100] for each in (model, teacher)
    )
    divergence = F.kl_div((ours / 2).log_softmax(1), (theirs.detach() / 2).softmax(1), reduction="batchmean")
    expected = 0.3 * 4 * divergence + 0.7 * model(**batch).loss
    found = distillation(teacher, weight=0.3, temperature=2)(model, batch)["loss"].tensor()
    assert error(with_gradient(model, found), with_gradient(model, expected)) < 1e-5


@pytest.mark.parametrize("architecture", ["gemma2", "bloom"])
def test_samples_follow_the_models_own_distribution(architecture):
    model, count = tiny(architecture, vocab_size=4, initializer_range=0.2), 4000
    [answers] = sample(model, [[1, 2, 3, 2, 3]], count, max_new_tokens=3, temperature=1.5, stop=[0], seeds=[0])
    statistic, seen = 0.0, Counter(map(tuple, answers))
    for answer, times in seen.items():
        logits = model(torch.tensor([[1, 2, 3, 2, 3, *answer]])).logits[0, 4:-1] / 1.5
        expected = count * (-F.cross_entropy(logits, torch.tensor(answer), reduction="sum")).exp().item()
        statistic += (times - expected) ** 2 / expected
    assert len(seen) > 30 and statistic < 72  # of chi-square with 39 degrees of freedom, the 99.9% point


@pytest.mark.parametrize("architecture", ["gpt_oss", "mamba"])
def test_an_answer_does_not_depend_on_its_company(architecture):
    model, options = tiny(architecture), {"max_new_tokens": 12, "stop": range(8)}
    together = sample(model, ROWS, 3, seeds=range(5), **options)
    assert together == [sample(model, [row], 4, seeds=[seed], **options)[0][:3] for seed, row in enumerate(ROWS)]
    assert len({len(answer) for group in together for answer in group}) > 3


@pytest.mark.parametrize("architecture", TREES)
def test_a_gpu_draws_the_same_answers(architecture, monkeypatch):
    model, options = tiny(architecture), {"max_new_tokens": 12, "stop": range(8), "seeds": range(5)}
    expected = sample(model, ROWS, 3, **options)
    accelerator.imitate(monkeypatch)
    assert sample(model, ROWS, 3, **options) == expected
    assert accelerator.Recording.replays > 8 or architecture in ("gpt_oss", "qwen3_moe", "deepseek_v3")


def test_a_gpu_stops_each_answer_at_the_end_of_the_context(monkeypatch):
    model, prompts = tiny("gpt2", n_positions=16), [[1] * 14, [2, 3]]
    expected = sample(model, prompts, stop=[], seeds=range(2))
    accelerator.imitate(monkeypatch)
    assert sample(model, prompts, stop=[], seeds=range(2)) == expected
    assert [len(answer) for [answer] in expected] == [2, 14]


def test_a_prompt_is_computed_once_and_a_finished_answer_no_more():
    model = tiny("llama")
    sample(model, [[1]])
    counts = tokens_computed(model)
    [answers] = sample(model, ROWS[:1], 8, max_new_tokens=30, stop=range(8), seeds=[0])
    assert sum(counts) == len(ROWS[0]) + sum(len(answer) - 1 for answer in answers)


@pytest.mark.parametrize("is_narrow", [False, True])
@pytest.mark.parametrize(
    ("architecture", "is_tied"), [("llama", False), ("gemma2", True), ("gpt2", True), ("phi", False)]
)
def test_lean_layers_are_those_of_peft(architecture, is_tied, is_narrow):
    base = tiny(architecture, tie_word_embeddings=is_tied).to(torch.bfloat16 if is_narrow else torch.float32)
    tokens = [5, 0, 21] if is_tied else {"embed_tokens": [5, 0], "lm_head": [21, 5]}
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, trainable_token_indices=tokens)
    model, batch = peft.get_peft_model(base, adapters).eval(), batch_of(ROWS)
    with torch.autocast("cpu", enabled=is_narrow):
        found = log_probs(model, batch)
        with torch.no_grad():
            torch.testing.assert_close(log_probs(model, batch), found)
    assert ways_of(model).takes_trees and not any("forward" in vars(each) for each in model.modules())
    found = with_gradient(model, found)
    assert error(found, with_gradient(model.float(), by_the_model(model, batch))) < (0.1 if is_narrow else 1e-5)


def test_a_real_model_in_bfloat16_takes_the_tree():
    """Its rounding errors on special tokens are as large as its logits."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16"
        )
    except OSError:
        pytest.skip("SmolLM2 cannot be downloaded")
    assert ways_of(model).takes_trees


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_packed_layers_draw_the_adapted_models_answers(architecture, monkeypatch):
    monkeypatch.setattr(products, "is_mkl_slow", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(products, "_SMALLEST_WEIGHT", 1)
    adapters = peft.LoraConfig(
        target_modules=r".*(q_proj|down_proj|c_fc)", init_lora_weights=False, trainable_token_indices=[5]
    )
    model = peft.get_peft_model(tiny(architecture), adapters).eval()
    [[answer]] = sample(model, ROWS[:1], max_new_tokens=20, temperature=0, stop=[])
    assert model(torch.tensor([ROWS[0] + answer])).logits[0, -21:-1].argmax(-1).tolist() == answer
    with without_adapters(model):
        plain = log_probs(model, batch_of(ROWS))
    torch.testing.assert_close(plain, by_the_model(tiny(architecture), batch_of(ROWS)))
