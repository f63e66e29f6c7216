"""A step that does not wait for its device, and one that is replayed, make the same run as a plain one."""

import copy
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import samplewise as sw
from samplewise import capture
from samplewise.data import prefetch
from samplewise.data.examples import Columns
from samplewise.data.source import Position, Reader
from samplewise.engine.cuda import graphs, recurrent
from samplewise.engine.cuda.late_reads import UnreadOutcome
from samplewise.engine.loop import agenda
from samplewise.parallel.process import current_workers
from samplewise.tensors import tensors_in, to_device
from tests import problems
from tests.engine import accelerator
from tests.problems import PAD, mlp, regression, sgd, squared_error
from tests.support import assert_same, assert_same_bits, logged, weights_of


def with_outliers(dtype=torch.float64):
    inputs, targets = (part.to(dtype) for part in regression(48))
    targets[5], inputs[20] = torch.nan, torch.finfo(dtype).max ** 0.6  # the second ruins only BatchNorm's variance
    return inputs, targets


def masked(model, batch):
    return {"loss": sw.mean(squared_error(model, batch), mask=~(batch[1] < -0.5)), "size": batch[0][:, 0].sign()}


def adam(model, **options):
    return sw.Learner(torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3), clip=sw.GlobalNorm(0.5), **options)


def dropout_and_batch_norm(fit, micro_size=None, dtype=torch.float64, until="30 steps"):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 1), nn.Flatten(0)).to(dtype)
    learner = adam(model, lr=sw.cosine(0.01, over="200 samples"), betas=(0.9, sw.half_life("9 steps")))
    fit(model, masked, learner, data=sw.Batches(with_outliers(dtype), 8, micro_size), average="4 steps", until=until)


def accumulation(fit):
    dropout_and_batch_norm(fit, 3)


def scheduler_and_tensor_norm(fit):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    learner = sw.Learner(optimizer, scheduler=scheduler, clip=sw.TensorNorm(0.1))
    fit(model, masked, learner, data=sw.Batches(with_outliers(), 8, 4))


def momentum_that_comes_and_goes(fit):
    model = mlp()
    learner = sw.Learner(torch.optim.SGD(model.parameters(), 0.02), momentum=lambda clock: 0.9 * (clock.steps % 9 < 5))
    fit(model, masked, learner, data=sw.Batches(regression(48), 8))


def batches_without_samples(fit):
    model, data = problems.Tagger(), problems.sentences(48, masked=range(16))
    batches = sw.Batches(data, 8, 4, shuffle=False, collate=sw.pad(0, PAD, multiple=4))
    fit(model, problems.tagging, adam(model), data=batches)


def phases(fit):
    model, phases = problems.adversaries()
    fit(model, phases=phases, data=sw.Batches(regression(48), 8), average="3 steps")


def carried_state(fit):
    def objective(model, batch, state):
        result = problems.next_token(model, batch, state)
        return result | {"loss": result["loss"] * (batch[0][0, 0] != 3).double().reciprocal()}

    model = problems.Recurrent(dropout=0.2)
    fit(model, objective, sgd(model), data=sw.Streams(problems.token_stream(961), 4, 5, 2))


def counted_in_samples(fit):
    model = mlp()
    learner = sw.Learner(torch.optim.SGD(model.parameters()), lr=sw.per_sample(0.01))
    fit(model, masked, learner, data=sw.Batches(with_outliers(), 8), until="150 samples")


def changed_by_a_callback(fit):
    model = mlp(noisy=True)

    def change(trainer):
        next(each for each in model.modules() if isinstance(each, nn.Dropout)).p += 0.1
        next(model.parameters()).requires_grad_(trainer.clock.steps != 10)

    fit(model, masked, adam(model), data=sw.Batches(regression(48), 8), callbacks=[sw.Every("10 steps", change)])


def two_denominators(fit):
    model, batches = problems.Tagger(), sw.Batches(problems.sentences(48), 8, 4, collate=sw.pad(0, PAD, multiple=16))
    fit(model, problems.two_denominators, adam(model), data=batches)


class CachedPositions(nn.Embedding):
    """Replaces its table when a longer input comes, as rotary embeddings do."""

    table = torch.zeros(0)

    def forward(self, tokens):
        if len(self.table) < tokens.shape[1]:
            self.table = torch.arange(tokens.shape[1], device=tokens.device, dtype=self.weight.dtype).sin()
        return super().forward(tokens) + self.table[: tokens.shape[1], None]


def a_table_that_grows(fit):
    model = CachedPositions(7, 3, dtype=torch.float64)
    rows = [torch.randint(7, (9 if number // 2 == 10 else 4,)) for number in range(60)]
    batches = sw.Batches(rows, 2, shuffle=False)
    fit(model, lambda model, tokens: model(tokens).square().mean((1, 2)), adam(model), data=batches)


def recurrent_dropout(fit):
    model = problems.Recurrent()
    model.lstm = nn.LSTM(5, 5, 2, batch_first=True, dropout=0.2).double()
    fit(model, problems.next_token, sgd(model), data=sw.Streams(problems.token_stream(961), 4, 5))


SCENARIOS = [
    recurrent_dropout,
    a_table_that_grows,
    dropout_and_batch_norm,
    accumulation,
    scheduler_and_tensor_norm,
    momentum_that_comes_and_goes,
    batches_without_samples,
    phases,
    carried_state,
    counted_in_samples,
    changed_by_a_callback,
    two_denominators,
]


def run(scenario, folder, compile=False, device="cpu", **options):
    """Return the warnings."""

    def fit(*arguments, data, until="30 steps", callbacks=(), **given):
        trainer = sw.Trainer(*arguments, run_dir=folder, compile=compile, **given)
        trainer.fit(data, until=until, report_every="7 steps", callbacks=callbacks)

    sw.setup(0, device=device)
    with warnings.catch_warnings(record=True, action="always") as caught:
        scenario(fit, **options)
    return [str(each.message) for each in caught]


@pytest.fixture(autouse=True)
def _no_redrawing(monkeypatch):
    monkeypatch.setattr(agenda, "_REDRAW_SECONDS", 1e9)


@pytest.mark.parametrize("compile", [False, "max"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_run_its_log_and_its_warnings_are_those_of_a_step_that_waits(scenario, compile, tmp_path, monkeypatch):
    expected = run(scenario, tmp_path / "waits")
    accelerator.imitate(monkeypatch)
    judge, judged = UnreadOutcome.step, []
    monkeypatch.setattr(UnreadOutcome, "step", lambda *given: judged.append(1) or judge(*given))
    said = run(scenario, tmp_path / "late", compile)

    assert len(judged) >= 25 or scenario is counted_in_samples
    if compile and scenario is two_denominators:
        assert "without CUDA graphs, because its loss has several denominators" in said.pop(0)
    elif compile:
        assert accelerator.Recording.replays > 10
    assert said == expected
    assert_same(weights_of(tmp_path / "late"), weights_of(tmp_path / "waits"))
    for line, other in zip(logged(tmp_path / "late"), logged(tmp_path / "waits"), strict=True):
        assert line["clock"] == other["clock"]
        assert line["metrics"] == pytest.approx(other["metrics"], rel=1e-10)


@pytest.mark.parametrize("scenario", [accumulation, two_denominators])
def test_auto_replays_what_it_can_and_says_nothing(scenario, tmp_path, monkeypatch):
    expected = run(scenario, tmp_path / "plain")
    accelerator.imitate(monkeypatch)
    assert run(scenario, tmp_path / "auto", "auto") == expected
    assert (accelerator.Recording.replays > 10) == (scenario is accumulation)
    assert_same(weights_of(tmp_path / "auto"), weights_of(tmp_path / "plain"))


@pytest.mark.parametrize(
    "obstacle", [(capture, "has_room", False), (torch, "are_deterministic_algorithms_enabled", True)]
)
def test_auto_yields_to_scarce_memory_and_to_deterministic_kernels(obstacle, tmp_path, monkeypatch):
    accelerator.imitate(monkeypatch)
    monkeypatch.setattr(*obstacle[:2], lambda *_: obstacle[2])
    run(accumulation, tmp_path, "auto")
    assert accelerator.Recording.replays == 0


def test_auto_asks_only_once_for_memory_that_is_not_there(tmp_path, monkeypatch):
    accelerator.imitate(monkeypatch)
    asked = []
    monkeypatch.setattr(capture, "has_room", asked.append)
    run(accumulation, tmp_path, "auto")
    assert len(asked) == 1


def test_the_scenarios_skip_for_a_loss_and_for_a_buffer(tmp_path):
    said = " ".join(run(dropout_and_batch_norm, tmp_path / "first"))
    assert "the loss is not finite" in said and "the buffer 1.running_var is not finite" in said
    assert run(carried_state, tmp_path / "second")


@pytest.mark.parametrize("compile", [False, "max"])
def test_a_resumed_run_has_the_same_bits(compile, tmp_path, monkeypatch):
    accelerator.imitate(monkeypatch)
    for folder, steps in (("whole", 30), ("resumed", 13), ("resumed", 30)):
        run(
            dropout_and_batch_norm,
            tmp_path / folder,
            compile,
            micro_size=4,
            dtype=torch.float32,
            until=f"{steps} steps",
        )
    assert_same_bits(weights_of(tmp_path / "resumed"), weights_of(tmp_path / "whole"))


def test_an_update_is_read_once_and_only_after_the_next_ones_passes(monkeypatch):
    events = []

    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ in ("tolist", "item", "__float__", "__bool__", "__int__"):
                events.append("read")
            return function(*arguments, **options or {})

    def objective(model, batch):
        events.append("pass")
        return masked(model, batch)

    accelerator.imitate(monkeypatch)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1), nn.Flatten(0))
    trainer = sw.Trainer(model, objective, adam(model), average="4 steps")
    clear = sw.Every("4 steps", lambda trainer: events.clear() if trainer.clock.steps == 4 else None)
    with Reads():
        trainer.fit(
            sw.Batches(tuple(part.float() for part in regression(96)), 8, 4), until="7 steps", callbacks=[clear]
        )
    assert events[:8] == ["pass", "pass", "pass", "pass", "read", "pass", "pass", "read"]


@pytest.mark.parametrize(
    ("objective", "reason"),
    [
        (lambda model, batch: squared_error(model, batch)[batch[1] > -9], "seems to read values on the host"),
        (lambda model, batch: squared_error(model, batch) * np.random.rand(), "draws random numbers on the host"),
        (lambda model, batch, clock: squared_error(model, batch) / (1 + clock.steps), "takes clock"),
    ],
)
def test_what_cannot_be_captured_still_runs_and_says_why(objective, reason, tmp_path, monkeypatch):
    def scenario(fit):
        model = mlp(noisy=True)
        fit(model, objective, adam(model), data=sw.Batches(regression(48), 8, 4))

    run(scenario, tmp_path / "plain")
    accelerator.imitate(monkeypatch)
    (said,) = run(scenario, tmp_path / "max", "max")
    assert "runs without CUDA graphs" in said and reason in said
    assert_same(weights_of(tmp_path / "max"), weights_of(tmp_path / "plain"))


def test_a_graph_keeps_the_tables_that_it_reads(tmp_path, monkeypatch):
    accelerator.imitate(monkeypatch)
    capture, captured = graphs.Graphs._capture, []
    monkeypatch.setattr(graphs.Graphs, "_capture", lambda *given: captured.append(capture(*given)) or captured[-1])
    run(a_table_that_grows, tmp_path, "max")
    assert [[len(table) for table in each.constants] for each in captured] == [[4]]


class MaxNorm(nn.Linear):
    def forward(self, inputs):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.5)
        return super().forward(inputs)


class Assigning(torch.optim.SGD):
    """From its `start`th step on, gives the `part` of each parameter new memory."""

    start, part, steps = 0, staticmethod(lambda parameter: parameter), 0

    def step(self):
        self.steps += 1
        for parameter in self.param_groups[0]["params"] if self.steps > self.start else ():
            self.part(parameter).data = self.part(parameter).data * 0.99
        super().step()


def a_max_norm_layer(fit):
    model = nn.Sequential(MaxNorm(4, 6), nn.Tanh(), nn.Linear(6, 1), nn.Flatten(0)).double()
    fit(model, squared_error, adam(model), data=sw.Batches(regression(48), 8))


def an_optimizer_that_assigns(fit, **habits):
    model = mlp()
    vars(optimizer := Assigning(model.parameters(), 0.05)).update(habits)
    fit(model, squared_error, optimizer, data=sw.Batches(regression(48), 8))


ASSIGNING = [
    a_max_norm_layer,
    an_optimizer_that_assigns,
    partial(an_optimizer_that_assigns, start=10),
    partial(an_optimizer_that_assigns, start=10, part=lambda parameter: parameter.grad),
]


@pytest.mark.parametrize("compile", ["graphs", "max"])
@pytest.mark.parametrize("scenario", ASSIGNING)
def test_a_graph_never_trains_memory_that_a_tensor_has_left(scenario, compile, tmp_path, monkeypatch):
    run(scenario, tmp_path / "plain")
    accelerator.imitate(monkeypatch)
    said = run(scenario, tmp_path / "graphs", compile)
    assert_same(weights_of(tmp_path / "graphs"), weights_of(tmp_path / "plain"))
    assert all("assigns to a tensor's .data" in line for line in said) and (said or accelerator.Recording.replays)


def test_an_assignment_during_a_capture_is_undone():
    weight = torch.ones(2)
    with pytest.raises(graphs.CannotCapture, match="assigns"), graphs._unmoved([weight]):
        weight.data = torch.zeros(2)
    assert weight.tolist() == [1, 1]


def half_precision_loss(fit, count):
    def objective(model, batch):
        total = squared_error(model, batch).mean().half()
        return total if count is None else sw.Mean(total * 1000, batch[1].new_tensor(count))

    model = mlp().float()
    data = sw.Batches(tuple(part.float() for part in regression(48)), 8)
    fit(model, objective, sgd(model), data=data, until="3 steps", precision="fp16")


@pytest.mark.parametrize("count", [None, 100_000])
def test_a_half_precision_loss_takes_a_scale_and_a_count_beyond_its_range(count, tmp_path, monkeypatch):
    run(half_precision_loss, tmp_path / "host", count=count)
    accelerator.imitate(monkeypatch)
    run(half_precision_loss, tmp_path / "device", count=count)
    assert_same_bits(weights_of(tmp_path / "device"), weights_of(tmp_path / "host"))


class Kernels(TorchFunctionMode):
    """Notes how the recurrent kernels are called."""

    def __init__(self):
        self.calls = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (torch.lstm, torch.gru, torch.rnn_tanh):
            dropout = next(each for each in arguments if isinstance(each, float))
            self.calls.append((dropout, torch.is_autocast_enabled("cpu"), arguments[0].dtype))
        return function(*arguments, **options or {})


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("kind", [partial(nn.LSTM, proj_size=2), partial(nn.GRU, bidirectional=True), nn.RNN])
def test_dropout_between_recurrent_layers_is_taken_out_of_the_kernel(kind, is_packed):
    layer, inputs = kind(3, 4, 3, dropout=0.3, batch_first=True).double(), torch.randn(2, 5, 3).double()
    inputs = nn.utils.rnn.pack_padded_sequence(inputs, [5, 2], batch_first=True) if is_packed else inputs
    recurrent.guard_recurrent_layers(guarded := copy.deepcopy(layer))
    outputs = []
    for each in (layer, copy.deepcopy(guarded)):
        torch.manual_seed(1)
        with Kernels() as kernels:
            outputs.append(tensors_in(each(inputs)))
    assert_same(*outputs)
    assert [dropout for dropout, _, _ in kernels.calls] == [0] * 3


@pytest.mark.parametrize(("precision", "expected"), [("bf16", (False, torch.float32)), ("fp16", (True, torch.float16))])
def test_recurrent_layers_never_get_fp16_without_a_loss_scale(precision, expected, monkeypatch):
    accelerator.imitate(monkeypatch)
    model = nn.Sequential(nn.Linear(3, 3), nn.GRU(3, 3))
    trainer = sw.Trainer(model, lambda model, x: model(x)[0].float().sum(1), sgd(model), precision=precision)
    with Kernels() as kernels:
        trainer.evaluate([torch.randn(4, 3)])
    assert {call[1:] for call in kernels.calls} == {expected}


def test_a_batch_moves_itself_only_after_its_copies_have_arrived(monkeypatch):
    events = []

    @dataclass
    class Own:
        inputs: torch.Tensor

        def to(self, device):
            events.append("to")
            return self

    copies = SimpleNamespace(
        start=lambda tensor: events.append("start") or tensor, join=lambda: events.append("copies")
    )
    monkeypatch.setattr(prefetch, "_Copies", lambda device: copies)
    batches = sw.Batches([*torch.ones(4, 1)], 2, collate=lambda rows: Own(torch.stack(rows)))
    shares = batches.for_training(Position(0, 0, 1), Reader(0, current_workers(), torch.device("cpu")), sw.Clock)
    next(prefetch.on_device(shares, torch.device("cuda")))
    assert events == ["start", "copies", "to"]


def test_the_step_waits_once_for_a_large_copy_and_not_for_a_small_one(monkeypatch):
    waits, pinned = [], SimpleNamespace(to=lambda *_, **__: SimpleNamespace(record_stream=id))
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: "copies")
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(wait_stream=waits.append))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: pinned)
    copies = prefetch._Copies(torch.device("cuda"))
    for size, expected in (1, []), (1 << 20, ["copies"]), (1, ["copies"]):
        copies.start(torch.ones(size))
        copies.join()
        assert waits == expected


def test_a_packed_sequence_takes_its_indices_to_the_device():
    packed = nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    moved, _ = to_device((packed, torch.ones(2)), torch.device("meta"))
    assert [part.device.type for part in moved] == ["meta", "cpu", "meta", "meta"]


class Opaque:
    def __init__(self, examples):
        self.parts = torch.utils.data.default_collate(examples)

    def __repr__(self):
        return "Opaque"


def test_a_batch_whose_tensors_cannot_be_seen_is_never_replayed(tmp_path, monkeypatch):
    def scenario(fit):
        model, batches = mlp(), sw.Batches(regression(48), 8, collate=Opaque)
        fit(model, lambda model, batch: squared_error(model, batch.parts), adam(model), data=batches)

    accelerator.imitate(monkeypatch)
    (said,) = run(scenario, tmp_path, "max")
    assert "its batch holds a Opaque" in said and not accelerator.Recording.replays


def test_loading_ahead_waits_for_the_end_of_an_epoch():
    reader = Reader(0, current_workers(), torch.device("cpu"))
    shares = sw.Batches(regression(24), 8).for_training(Position(0, 0, 1), reader, sw.Clock)
    sent = islice(prefetch.on_device(shares, reader.device), 6)
    assert [share.load_next is not None for share in sent] == [True, True, False] * 2


def test_graphs_alone_insist_on_a_capture(monkeypatch):
    accelerator.imitate(monkeypatch)
    model = mlp()
    trainer = sw.Trainer(model, lambda model, x: model(x[x[:, 0] > 0]), sgd(model, 0.001), compile="graphs")
    with pytest.raises(sw.UserError, match="cannot capture"):
        trainer.fit(sw.Batches(regression()[0], 37), until="9 steps")


@pytest.mark.parametrize("has_callbacks", [False, True])
def test_data_that_stay_on_the_device_give_the_same_batches_and_follow_changes(has_callbacks, monkeypatch):
    monkeypatch.setattr(Columns, "on", lambda self, _: Columns(tuple(each.clone() for each in self.data)))

    def batches(room):
        data = regression(20)
        reader = Reader(0, current_workers(), torch.device("cpu"), room=room, has_callbacks=has_callbacks)
        for _, share in zip(
            range(9), sw.Batches(data, 8, 3).for_training(Position(0, 0, 1), reader, sw.Clock), strict=False
        ):
            yield [each.data for each in share.micro_batches]
            (data[1].data if has_callbacks else data[1]).add_(share.position.offset == 0)

    assert_same_bits([*batches(10**6)], [*batches(0)])
