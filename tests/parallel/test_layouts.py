"""Every layout of four workers makes the run of one process, with the collectives of a hand-written FSDP2 loop."""

import os
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import samplewise as sw
from samplewise.runs import checkpoint_files
from samplewise.tensors import is_sharded, local, whole
from tests.parallel.forks import on_workers
from tests.parallel.layouts import LAYOUTS, PLAN, Collectives, Stacked
from tests.parallel.same_bits import classification, sentences
from tests.parallel.test_sharded import assert_same_run, run
from tests.problems import sgd
from tests.support import assert_same, assert_same_bits, weights_of

RELEASED = Path(__file__).parent / "released"
"""`plain` up to step 2 on two sharded workers, as the last release stored it."""


def train(model, objective, folder, learner=None, steps=2, callbacks=(), **options):
    """Five micro-batches leave some workers one fewer, and the second batch leaves some none."""
    learner = learner or sw.Learner(torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-5), clip=sw.GlobalNorm(0.5))
    trainer = sw.Trainer(model, objective, learner, run_dir=folder, **options)
    periods = {"validate_every": "9 steps", "report_every": "1 step", "callbacks": callbacks}
    validation = sw.Batches(sentences(3), 2)
    trainer.fit(sw.Batches(sentences(13), 10, 2), until=f"{steps} steps", validation=validation, **periods)


def plain(folder, **options):
    train(Stacked().double(), classification, folder, average="3 steps", **options)


def muon(folder, **options):
    for steps in (1, 2):
        model = Stacked().double()
        matrices = [each for each in model.blocks.parameters() if each.ndim == 2]
        rest = [each for each in model.parameters() if all(each is not other for other in matrices)]
        learners = [torch.optim.Muon(matrices), sw.Learner(torch.optim.Adafactor(rest), clip=sw.TensorNorm(0.1))]
        train(model, classification, folder, learners, steps, **options)


def compiled(folder, **options):
    with mock.patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        model = Interleaved(layers=2).double()
        trainer = sw.Trainer(model, classification, sgd(model), run_dir=folder, compile=True, **options)
        trainer.fit(sw.Batches(sentences(), 6, 2), until="2 steps")


def hooks_and_references(folder, **options):
    """All of this is attached before the sharding."""
    model = Stacked().double()
    model.blocks[1].up.weight.register_hook(lambda gradient: gradient * 0.5)
    model.blocks[0].up.weight.register_hook(torch.zeros_like).remove()
    head, bias = model.head.weight, model.blocks[2].down.bias
    alias, state = model.blocks[0].down.weight.data, model.state_dict()

    def objective(model, batch):
        return (
            classification(model, batch)["loss"] + head.square().sum() / 100 + (head * state["embedding.weight"]).mean()
        )

    def shrink(trainer):
        with torch.no_grad():
            bias.mul_(0.5)
        alias.clamp_(-0.1, 0.1)

    train(model, objective, folder, sgd(model), callbacks=[sw.Every("1 step", shrink)], **options)


def ordered(folder, steps=3, **options):
    model = Stacked()
    learner = sw.Learner(torch.optim.AdamW(model.parameters()), clip=sw.Value(0.01), sync=sw.Ordered())
    train(model, classification, folder, learner, steps, precision="bf16", **options)


class Interleaved(Stacked):
    """Calls its blocks in another order than it lists them in."""

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in (*self.blocks[::2], *self.blocks[1::2]):
            hidden = block(hidden)
        return self.head(hidden)


def collectives_of(step):
    step()
    with Collectives() as counted:
        step()
    return counted.calls, counted.bytes


def count_collectives():
    """Return the calls and bytes of a step of two micro-batches on each worker, by who makes it."""
    batch, found = sentences(2), {}

    def ours(model, **options):
        del model.gain, model.norm
        trainer = sw.Trainer(model, classification, sgd(model), **{"shard": True} | options)
        return collectives_of(lambda: trainer.step(batch, batch))

    def by_hand():
        for _ in range(2):
            classification(peer, batch)["loss"].mean().backward()

    peer = Interleaved(6)
    del peer.gain, peer.norm
    for module in (*peer.blocks, peer):
        fully_shard(module)
    found = {"by hand": collectives_of(by_hand), "ours": ours(Interleaved(6)), "deeper": ours(Interleaved(12))}
    found["bf16"] = ours(Interleaved(6), precision="bf16")
    patient = Interleaved(6)
    del patient.gain, patient.norm
    for module in (*patient.blocks, patient):
        fully_shard(module)
    patient.set_requires_gradient_sync(False)
    trainer = sw.Trainer(patient, classification, sgd(patient))
    return found | {"without sync": collectives_of(lambda: trainer.step(batch, batch))}


def without_sync(folder, shard):
    model = Stacked().double()
    if shard:
        for module in (*model.blocks, model):
            fully_shard(module, ignored_params={model.gain})
        model.set_requires_gradient_sync(False)
    train(model, classification, folder, sgd(model))


def editing(edit):
    model = Stacked()
    model.blocks[1].up.register_forward_pre_hook(lambda layer, inputs: (edit(layer.weight), inputs)[1])
    trainer = sw.Trainer(model, classification, sgd(model), shard=True)
    with pytest.raises(sw.UserError, match=r"a forward pass changes a weight of blocks\.1"):
        trainer.step(sentences(2))


def refusals():
    for options, message in (({"replicas": 3}, "start a multiple of 3"), ({"tensor": 2}, "has no plan")):
        with pytest.raises(sw.UserError, match=message):
            sw.Trainer(Stacked(), shard=sw.Sharding(**options))
    with pytest.raises(sw.UserError, match=r"blocks\.0\.down cannot be cut colwise"):
        sw.Trainer(Stacked(), shard=sw.Sharding(tensor=2, plan=PLAN | {"blocks.*.down": "colwise"}))
    model = Stacked()
    row = model.head.weight.data[0]
    sw.Trainer(model, shard=True)
    with pytest.raises(sw.UserError, match=r"this view of head\.weight is from before the sharding"):
        row.zero_()
    model = Stacked()
    model.head.weight.data = model.embedding.weight.data
    with pytest.raises(sw.UserError, match=r"weight shares its memory with \w+\.weight"):
        sw.Trainer(model, shard=True)
    editing(lambda weight: weight.data.clamp_(-0.1, 0.1))
    editing(lambda weight: setattr(weight, "data", weight.data / 2))


def files_checked_in_a_resume(folder):
    with mock.patch.object(checkpoint_files, "tensor_checksum", wraps=checkpoint_files.tensor_checksum) as checked:
        model = Stacked().double()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-5)
        sw.Trainer(model, classification, optimizer, run_dir=folder, average="3 steps", shard=True)
    return checked.call_count


SCENARIOS = {
    muon: ["sharded", "hybrid and tensor"],
    compiled: ["sharded", "tensor"],
    hooks_and_references: ["hybrid", "tensor"],
    without_sync: ["sharded"],
}
ORDERED = ["hybrid", "offloaded", "sharded"]


def run_all(root):
    if os.environ["WORLD_SIZE"] == "1":
        for scenario in (plain, *SCENARIOS):
            run(scenario, root / scenario.__name__, shard=False)
        run(plain, root / "left alone", steps=len(LAYOUTS) + 1)
        run(ordered, root / "ordered", shard=True)
        return None
    for steps, (name, layout) in enumerate(LAYOUTS.items(), start=1):
        run(plain, root / f"plain {name}", shard=layout)
        run(plain, root / "moved", steps=steps, shard=layout)
    run(plain, root / "moved", steps=len(LAYOUTS) + 1, shard=True)
    run(plain, root / "released", steps=len(LAYOUTS) + 1, shard=LAYOUTS["tensor"])
    for scenario, names in SCENARIOS.items():
        for name in names:
            run(scenario, root / f"{scenario.__name__} {name}", shard=LAYOUTS[name])
    for steps, name in zip((1, 2, 3), ORDERED, strict=True):
        run(ordered, root / "ordered and moved", steps=steps, shard=LAYOUTS[name])
    outputs = {"collectives": count_collectives(), "checked": files_checked_in_a_resume(root / "plain sharded")}
    refusals()
    return outputs


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    shutil.copytree(RELEASED, root / "released")
    on_workers(1, run_all, root)
    return root, on_workers(4, run_all, root)


@pytest.mark.parametrize(
    ("scenario", "layout"),
    [(each.__name__, name) for each, names in ({plain: LAYOUTS} | SCENARIOS).items() for name in names],
)
def test_a_layout_matches_one_process(runs, scenario, layout):
    assert_same_run(runs[0] / f"{scenario} {layout}", runs[0] / scenario)


def test_a_run_moves_through_all_layouts(runs):
    assert_same(weights_of(runs[0] / "moved"), weights_of(runs[0] / "left alone"))


def test_a_sharded_run_of_the_last_release_goes_on(runs):
    assert_same(weights_of(runs[0] / "released"), weights_of(runs[0] / "left alone"))


def test_ordered_keeps_its_bits_from_layout_to_layout(runs):
    assert_same_bits(weights_of(runs[0] / "ordered and moved"), weights_of(runs[0] / "ordered"))


def test_a_step_makes_the_collectives_of_a_hand_written_loop_and_no_message_per_block(runs):
    calls = {name: each[0] for name, each in runs[1][0]["collectives"].items()}
    assert calls["ours"]["reducescatter"] == calls["by hand"]["reducescatter"] == 2 * 7
    assert calls["ours"]["allgather"] == calls["by hand"]["allgather"] - 1  # what is no block is gathered once
    assert calls["ours"].keys() == {"allgather", "reducescatter", "messages"}
    assert calls["deeper"]["messages"] == calls["ours"]["messages"]
    assert calls["without sync"]["reducescatter"] == 7


def test_bf16_gathers_the_matrices_in_16_bits(runs):
    ours, narrow = (runs[1][0]["collectives"][name][1] for name in ("ours", "bf16"))
    assert narrow.total() - narrow["reducescatter"] < 0.7 * (ours.total() - ours["reducescatter"])
    assert narrow["reducescatter"] == ours["reducescatter"]


def test_each_worker_checks_only_its_own_files(runs):
    assert [worker["checked"] for worker in runs[1]] == [2] * 4


def on_six_workers(root):
    workers = sw.Trainer(nn.Linear(1, 1)).workers
    own = "x" * workers.rank
    for name in ("whole", "tensor"):
        run(plain, root / name, shard=LAYOUTS[name])
    return (
        workers.gather(own),
        workers.gather_on_leader(own),
        workers.from_leader(lambda: [own]),
        workers.max_numbers([-workers.rank, workers.rank]),
        workers.sum_numbers([2**workers.rank]),
    )


def test_many_workers_talk_through_collectives_and_a_tree(tmp_path):
    everyones = ["x" * rank for rank in range(6)]
    expected = [(everyones, [] if rank else everyones, [""], [0, 5], [63]) for rank in range(6)]
    assert on_workers(6, on_six_workers, tmp_path) == expected
    run(plain, tmp_path / "alone")
    for name in ("whole", "tensor"):
        assert_same_run(tmp_path / name, tmp_path / "alone")


def language_model(kind, adapts):
    import peft
    import transformers

    sizes = {"vocab_size": 23, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "head_dim": 4}
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=4, num_key_value_heads=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).double()
    adapters = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["lm_head"])
    return peft.get_peft_model(model, adapters) if adapts else model


def fine_tune(root, kind, adapts):
    sw.setup(0, device="cpu")
    with torch.device("meta"):
        model = language_model(kind, adapts)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.5)

    def objective(model, batch):
        return classification(lambda tokens: model(tokens).logits, batch)

    trainer = sw.Trainer(model, objective, optimizer, shard=sw.Sharding(tensor=1 if kind == "mixtral" else 2))
    assert not sw.load_weights(model, root / kind)
    if kind != "mixtral":  # its experts have no float64 kernel
        trainer.fit(sw.Batches(sentences(), 6, 2), until="2 steps")
    share = sum(local(each).numel() for each in model.parameters()) / sum(each.numel() for each in model.parameters())
    # What the plan does not cut is shared by only two of the four workers.
    assert share < 0.4 or not any(map(is_sharded, model.parameters()))
    return {name: whole(each) for name, each in model.state_dict().items()}


FINE_TUNED = [("qwen3", False), ("llama", True), ("mixtral", False)]


def fine_tune_all(root):
    return [fine_tune(root, *each) for each in FINE_TUNED]


def test_a_transformers_folder_is_loaded_in_pieces_and_trained_by_its_own_plan(tmp_path):
    saved = {kind: language_model(kind, adapts=False) for kind, _ in FINE_TUNED}
    for kind, model in saved.items():
        model.save_pretrained(tmp_path / kind)
    expected = fine_tune_all(tmp_path)
    assert_same_bits(expected[2], saved["mixtral"].state_dict())
    assert_same_bits(expected[1]["base_model.model.model.norm.weight"], saved["llama"].model.norm.weight)
    # transformers computes its norms in float32, so a last bit of float64 can grow to one of float32.
    torch.testing.assert_close(on_workers(4, fine_tune_all, tmp_path)[0], expected, rtol=0, atol=1e-6)


def test_lora_from_the_meta_device_starts_at_zero():
    with torch.device("meta"):
        model = language_model("llama", adapts=True)
    sw.Trainer(model, shard=True)
    sums = {side: sum(p.abs().sum() for name, p in model.named_parameters() if side in name) for side in ("_A.", "_B.")}
    assert sums["_A."] > 0 == sums["_B."]


def test_a_folder_of_pickled_weights_loads(tmp_path):
    torch.save((saved := Stacked()).state_dict(), tmp_path / "pytorch_model.bin")
    sw.load_weights(model := Stacked(), tmp_path)
    assert_same_bits(model.state_dict(), saved.state_dict())
