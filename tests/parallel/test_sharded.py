"""A sharded model makes the same run as a whole one."""

import json
import os
import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import samplewise as sw
from samplewise.learners import rules
from samplewise.parallel import scratch
from samplewise.runs import checkpoint_files, encoding
from samplewise.tensors import is_sharded, local
from tests import problems
from tests.parallel import same_bits
from tests.parallel.forks import on_workers
from tests.parallel.same_bits import Transformer, classification, cnn, pictures, sentences
from tests.support import assert_same, assert_same_bits, logged, weights_of

STAGES = {2: 3, 3: 6, 1: 9}
"""Up to which step the resumed runs go on each number of workers."""


def train(model, objective, data, folder, learner=None, steps=4, sizes=(10, 2), callbacks=(), **options):
    """An epoch has 43 examples. Five micro-batches leave some workers one fewer, and its last batch some none."""
    if "phases" not in options:
        learner = learner or sw.Learner(
            torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-5), clip=sw.GlobalNorm(0.5)
        )
    trainer = sw.Trainer(model, objective, learner or (), run_dir=folder, **options)
    periods = {"validate_every": "3 steps", "report_every": "1 step", "callbacks": callbacks}
    trainer.fit(sw.Batches(data, *sizes), until=f"{steps} steps", validation=sw.Batches(data, 9), **periods)
    return trainer


def doubles():
    return pictures()[0].double(), pictures()[1]


def tied_and_averaged(folder, steps=6, **options):
    model = Transformer(recomputes=True).double()
    trainer = train(model, classification, sentences(), folder, steps=steps, average="3 steps", **options)
    return trainer.predict(sw.Batches(sentences(), 11))


def batch_norm_and_a_nan(folder, **options):
    def objective(model, batch, clock):
        return classification(model, batch)["loss"] * (torch.nan if clock.steps == 1 and model.training else 1)

    model = cnn().double()
    learner = sw.Learner(torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1), clip=sw.TensorNorm(1))
    train(model, objective, doubles(), folder, learner, callbacks=[sw.Histograms("2 steps")], **options)


class LayerDrop(nn.Module):
    """Skips layers at random, calls one twice, leaves one unused, and has parameters that cannot be sharded."""

    def __init__(self, reorders=True):
        super().__init__()
        self.reorders = reorders
        self.words, self.gain = nn.Embedding(23, 5, sparse=True), nn.Parameter(torch.tensor(1.0))
        self.layers, self.head = nn.ModuleList(nn.Linear(5, 5) for _ in range(5)), nn.Linear(5, 23)

    def forward(self, tokens):
        hidden = self.words(tokens)
        chosen = torch.randperm(4)[: torch.randint(4, ())].tolist()
        for place in [*chosen, 0] if self.reorders else sorted(chosen):
            hidden = self.layers[place](hidden).tanh_()
        return self.head(hidden) * self.gain


def layer_drop(folder, **options):
    model = LayerDrop().double()
    groups = [{"params": model.layers.parameters(), "weight_decay": 0.1}, {"params": [model.gain, model.words.weight]}]
    learners = [
        torch.optim.SGD(groups, lr=0.1),
        sw.Learner(rules.NormalizedAdagrad(model.head.parameters(), lr=0.01), clip=sw.Value(0.01)),
    ]
    train(model, classification, sentences(), folder, learners, **options)


def phases_on_a_dict_of_models(folder, **options):
    def fool(model, batch):
        return model["critic"](model["maker"](batch[0])).square().mean(1)

    def judge(model, batch):
        return (model["critic"](batch[0]) - model["critic"](model["maker"](batch[0])).tanh()).mean(1)

    layers = [nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh(), nn.Conv2d(3, 3, 1)), cnn()]
    model = nn.ModuleDict(dict(zip(("maker", "critic"), layers, strict=True))).double()
    pairs = ("critic", judge), ("maker", fool)
    phases = [sw.Phase(name, objective, torch.optim.SGD(model[name].parameters(), 0.1)) for name, objective in pairs]
    train(model, None, doubles(), folder, phases=phases, **options)


def two_denominators_and_a_thaw(folder, **options):
    def objective(model, batch):
        hidden = model.blocks[1](model.embedding(batch[0]))  # not by way of the model's own forward
        losses = classification(model.head, (hidden, batch[1]))["loss"]
        return sw.mean(losses) + sw.mean(losses.square(), mask=batch[1].flatten() > 9)

    model = Transformer().double()
    thawed = [*model.blocks.requires_grad_(False).parameters()]
    optimizer = torch.optim.SGD(model.head.parameters(), 0.01, momentum=0.9)

    def thaw(trainer):
        if trainer.clock.steps == 2:
            optimizer.add_param_group({"params": [each.requires_grad_() for each in thawed]})

    train(model, objective, sentences(), folder, optimizer, callbacks=[sw.Every("2 steps", thaw)], **options)


def coupled(folder, **options):
    model, objective = problems.Towers(noisy=True), sw.whole_batch(problems.encode_pairs, problems.contrastive)
    train(model, objective, problems.pairs(), folder, torch.optim.SGD(model.parameters(), 0.1), **options)


def penalties(model, batch):
    inputs = batch[0].clone().requires_grad_()
    with torch.enable_grad():
        (slopes,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    return slopes.square().mean() + sum(each.square().sum() for each in model.parameters()) / 100


def penalties_without_blocks(folder, shard):
    model = cnn().double()
    train(model, penalties, doubles(), folder, torch.optim.SGD(model.parameters(), 0.1), shard=shard and [])


def from_the_meta_device(folder, shard):
    with torch.device("meta"):
        model = nn.Sequential(*cnn(), nn.Unflatten(1, (1, 4)), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))
    model.double().append(nn.Flatten())
    train(model, classification, doubles(), folder, torch.optim.SGD(model.parameters(), 0.1), shard=True)


def sharded_by_hand(folder, shard):
    model = Transformer().double()
    if shard:
        for module in (*model.blocks, model):
            torch.distributed.fsdp.fully_shard(module)
    train(model, classification, sentences(), folder, torch.optim.SGD(model.parameters(), 0.1))


def calls_outside_the_trainer(folder, **options):
    """Each worker makes another number of passes, as in generation."""
    model, outputs = Transformer().double(), []

    def peek(trainer):
        with trainer.evaluating():
            for _ in range(1 + trainer.workers.rank):
                output = model(sentences()[0])
        outputs.append(output)
        if trainer.workers.is_leader:
            model(sentences()[0])

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train(model, classification, sentences(), folder, optimizer, callbacks=[sw.Every("2 steps", peek)], **options)
    return torch.stack(outputs)


class RemembersNorms(torch.optim.SGD):
    """Keeps a number for each parameter, as LAMB does."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["norm"] = parameter.square().sum().sqrt() + state.get("norm", 1.0)
            parameter -= 0.1 * parameter.grad / state["norm"]


def resumed_with_norms_in_the_state(folder, **options):
    for steps in (1, 2):
        model = cnn().double()
        train(model, classification, doubles(), folder, RemembersNorms(model.parameters()), steps, **options)


class MovesItsWeights(nn.GRU):
    """Does on the CPU what any recurrent layer does for cuDNN."""

    def flatten_parameters(self):
        for weight in filter(lambda each: not is_sharded(each), self._flat_weights):
            weight.data = weight.data.clone()


def recurrent(folder, kind=MovesItsWeights, **options):
    def objective(model, batch):
        return classification(model[2], (model[1](model[0](batch[0]))[0], batch[1]))

    model = nn.Sequential(nn.Embedding(23, 5), kind(5, 5, batch_first=True), nn.Linear(5, 23)).double()
    train(model, objective, sentences(), folder, **options)


SCENARIOS = [
    recurrent,
    resumed_with_norms_in_the_state,
    tied_and_averaged,
    batch_norm_and_a_nan,
    layer_drop,
    phases_on_a_dict_of_models,
    two_denominators_and_a_thaw,
    coupled,
    penalties_without_blocks,
    from_the_meta_device,
    sharded_by_hand,
    calls_outside_the_trainer,
]


def ordered_layer_drop(folder, reorders=False, **options):
    model = LayerDrop(reorders)
    same_bits.train(model, classification, sentences(), folder, 4, same_bits.learner(model, torch.optim.SGD), **options)


ORDERED = [*(each for each in same_bits.DENSE if each is not same_bits.narrow_weights), ordered_layer_drop]


def run(scenario, folder, **options):
    sw.setup(0, device="cpu")
    with warnings.catch_warnings(action="ignore", category=sw.SamplewiseWarning):
        return scenario(folder, **options)


def with_damage(root, count):
    """Lose one worker's file of the last checkpoint, and alter one in a copy of the run."""
    run(tied_and_averaged, root / "damaged", steps=3, shard=True)
    trainer = sw.Trainer(nn.Linear(1, 1))

    def damage():
        shutil.copytree(root / "damaged", root / "altered")
        for name in ("damaged", "altered"):
            last = max((root / name).glob("checkpoints/step-*"))
            listed = json.loads((last / "state.json").read_text())["large"]["bundles"]
            key = listed[f"tensors.0@{count - 1}"]
            content = bytearray((path := checkpoint_files.locate(last, key)).read_bytes())
            content[-1] ^= 1
            path.unlink() if name == "damaged" else path.write_bytes(content)

    run(tied_and_averaged, root / "damaged", steps=4, shard=True)
    trainer.workers.from_leader(damage)
    for name in ("damaged", "altered"):
        with warnings.catch_warnings(record=True, action="always") as caught:
            sw.setup(0, device="cpu")
            tied_and_averaged(root / name, steps=9, shard=True)
        assert not trainer.workers.is_leader or "passing over the damaged checkpoint" in str(caught[0].message)


def refusals(root):
    with pytest.raises(sw.UserError, match="the workers call it in different orders"):
        run(ordered_layer_drop, None, reorders=True, shard=True)
    with pytest.raises(sw.UserError, match="outside its forward pass"):
        train(cnn().double(), penalties, doubles(), None, sizes=(12, 2), shard=True)
    with pytest.raises(sw.UserError, match="outside its forward pass"):
        train(
            cnn(),
            lambda model, _: model[4].weight.full_tensor().square().sum(),
            pictures(),
            None,
            sizes=(12, 2),
            shard=True,
        )
    with pytest.raises(sw.UserError, match="worker 1 does not see the leader's"):
        train(cnn(), classification, pictures(), root / f"own-{os.environ['RANK']}", shard=True)


def shares_of_loaded_weights(root):
    with torch.device("meta"):
        model = Transformer().double()
    trainer = sw.Trainer(model, classification, shard=[nn.TransformerEncoderLayer])
    sw.load_weights(model, root / "resumed" / "model.safetensors")
    assert all(map(is_sharded, model.parameters()))
    share = sum(local(each).numel() for each in model.parameters()) / sum(each.numel() for each in model.parameters())
    return share, trainer.evaluate(sw.Batches(sentences(), 9))["loss"]


def run_all(root):
    count = int(os.environ["WORLD_SIZE"])
    encoding._LARGE_BYTES, scratch._SMALLEST_BYTES = 2000, 64
    outputs = {each.__name__: run(each, root / f"{each.__name__}-{count}", shard=count > 1) for each in SCENARIOS}
    for scenario in ORDERED if count != 2 else ORDERED[:2]:
        run(scenario, root / f"ordered-{scenario.__name__}-{count}", shard=True)
    run(tied_and_averaged, root / "resumed", steps=STAGES[count], shard=count > 1)
    run(tied_and_averaged, root / "sharded later", steps=STAGES[count], shard=count == 3)
    if count == 1:
        run(tied_and_averaged, root / "left alone", steps=9)
    if count == 2:
        outputs["loaded"] = shares_of_loaded_weights(root), logged(root / "resumed")
        with_damage(root, count)
        refusals(root)
    return outputs


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    return root, {count: on_workers(count, run_all, root) for count in STAGES}


def assert_same_run(folder, expected):
    assert_same(weights_of(folder), weights_of(expected))
    for line, other in zip(logged(folder), logged(expected), strict=True):
        assert line["metrics"] == pytest.approx(other["metrics"], rel=1e-9, nan_ok=True)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_a_sharded_run_matches_one_process(runs, name, count):
    root, outputs = runs
    assert_same_run(root / f"{name}-{count}", root / f"{name}-1")
    for worker in outputs[count]:
        torch.testing.assert_close(worker[name], outputs[1][0][name], rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    ("scenario", "count"), [*((each, 3) for each in ORDERED), *((each, 2) for each in ORDERED[:2])]
)
def test_ordered_and_sharded_gives_the_same_bits(runs, scenario, count):
    one, several = (same_bits.outcome(runs[0] / f"ordered-{scenario.__name__}-{each}") for each in (1, count))
    assert several == one


@pytest.mark.parametrize("name", ["resumed", "sharded later", "damaged", "altered"])
def test_a_run_resumes_on_other_workers_and_after_damage(runs, name):
    assert_same(weights_of(runs[0] / name), weights_of(runs[0] / "left alone"))


def test_a_sharded_runs_weights_load_whole_with_and_without_samplewise(runs):
    folder, model = runs[0] / "tied_and_averaged-3", Transformer().double()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    sw.load_weights(other := Transformer().double(), folder)
    assert_same_bits(other.state_dict(), model.state_dict())


def test_autocast_keeps_no_copy_of_a_sharded_models_weights():
    def objective(model, batch):
        caches.append(torch.is_autocast_cache_enabled())
        return classification(model, batch)

    caches = []
    for shard in (True, False):
        sw.Trainer(Transformer(), objective, precision="bf16", shard=shard).evaluate(sw.Batches(sentences(4), 4))
    assert caches == [False, True]


def test_each_worker_loads_its_share_of_a_weights_file(runs):
    for worker in runs[1][2]:
        (share, loss), log = worker["loaded"]
        assert share == pytest.approx(0.5, abs=0.01)
        assert loss == pytest.approx(log[-1]["metrics"]["loss"], rel=1e-12)


def test_weights_load_from_several_files_that_store_a_tied_one_once(tmp_path):
    weights = Transformer().state_dict()
    files = {name: f"model-{place % 2}.safetensors" for place, name in enumerate(weights) if name != "head.weight"}
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    sw.load_weights(model := Transformer(), tmp_path)
    assert_same_bits(model.state_dict(), weights)


def test_a_tensor_that_nothing_initialises_is_named():
    with torch.device("meta"):
        model = LayerDrop()
    with pytest.raises(sw.UserError, match="gain is on the meta device"):
        sw.Trainer(model, classification)
    with pytest.raises(sw.UserError, match="gain came from the meta device, and got no values"):
        sw.Trainer(model, classification, shard=True).evaluate(sw.Batches(sentences(), 9))


def test_blocks_from_the_meta_device_differ_from_each_other():
    with torch.device("meta"):
        model = nn.Transformer(4, 2, 2, 1, 8, batch_first=True)  # its own initialiser reaches into its layers
    sw.Trainer(model, shard=True)
    first, second = (layer.linear1.weight for layer in model.encoder.layers)
    assert first.isfinite().all() and not torch.equal(first, second)


@pytest.mark.parametrize(
    ("learner", "shard", "message"),
    [
        (lambda model: torch.optim.LBFGS(model.parameters()), True, "LBFGS works on whole tensors"),
        (lambda model: problems.sgd(model, sync=sw.BlockMomentum("2 steps")), True, "needs a whole model"),
        (lambda model: problems.sgd(model, sync=sw.Ordered(), clip=sw.TensorNorm(1)), True, "depends on the workers"),
        (problems.sgd, [nn.LSTM], "the model has no LSTM"),
        (problems.sgd, "Linear", "names no blocks"),
    ],
)
def test_what_cannot_be_sharded_is_refused_at_the_start(learner, shard, message):
    model = cnn()
    with pytest.raises(sw.UserError, match=message):
        sw.Trainer(model, classification, learner(model), shard=shard)
