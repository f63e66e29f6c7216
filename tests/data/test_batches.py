import os

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import samplewise as sw
from tests import problems
from tests.data.watching import evaluated, flat, reader, seen_by
from tests.support import assert_same


def test_the_order_follows_from_seed_and_epoch():
    batches = sw.Batches(torch.arange(20), 20)
    first, second = seen_by(batches, "2 epochs")
    assert sorted(first) == sorted(second) == list(range(20))
    assert first != second
    assert flat(seen_by(sw.Batches(torch.arange(20), 3), "1 epoch")) == first
    assert seen_by(batches, "1 epoch", seed=1) != [first]


def test_a_lone_example_joins_its_neighbour():
    assert list(map(len, seen_by(sw.Batches(torch.arange(21), 10), "1 epoch"))) == [10, 11]
    assert list(map(len, seen_by(sw.Batches(torch.arange(9), 9, 4), "1 epoch"))) == [4, 5]
    assert list(map(len, seen_by(sw.Batches(torch.arange(3), 3, 1), "1 epoch"))) == [1, 1, 1]


def test_every_kind_of_data_gives_the_same_batches(tmp_path):
    class Whole:
        def __len__(self):
            return 50

        def get_batch(self, indices):
            return torch.from_numpy(indices)

    np.save(tmp_path / "numbers.npy", np.arange(50).astype(">i4"))
    expected = seen_by(sw.Batches(torch.arange(50), 4), "2 epochs")
    for data in (np.arange(50), np.load(tmp_path / "numbers.npy", mmap_mode="r"), list(range(50)), range(50), Whole()):
        assert seen_by(sw.Batches(data, 4), "2 epochs") == expected
    (batch,) = sw.Batches({"x": torch.arange(3), "name": np.array(["a", "b", "c"])}, 3, shuffle=False)
    assert batch["name"] == ["a", "b", "c"]


@pytest.mark.parametrize("micro_size", [None, 1, 4])
def test_get_batch_can_draw_what_each_example_alone_would(micro_size):
    class Single:
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return np.random.randint(10**9)

    class Whole(Single):
        def get_batch(self, indices, seeds):
            return torch.tensor([np.random.RandomState(seed).randint(10**9) for seed in seeds])

    drawn = flat(seen_by(sw.Batches(Whole(), 10, micro_size), "2 epochs"))
    assert drawn == flat(seen_by(sw.Batches(Single(), 10), "2 epochs")) and len(set(drawn)) == 40


LENGTHS = np.random.RandomState(0).randint(1, 100, 500)


def test_length_grouping_saves_padding():
    batches = seen_by(sw.Batches(torch.arange(500), 8, lengths=LENGTHS), "1 epoch")
    longest = [LENGTHS[batch].max() for batch in batches]
    assert sum(most * len(batch) for most, batch in zip(longest, batches, strict=True)) < 1.05 * LENGTHS.sum()
    assert longest != sorted(longest)


def test_total_length_bounds_the_padded_batch():
    batches = seen_by(sw.Batches(torch.arange(500), lengths=LENGTHS, total_length=90), "1 epoch")
    assert sorted(flat(batches)) == list(range(500))
    assert all(len(batch) == 1 or len(batch) * LENGTHS[batch].max() <= 90 for batch in batches)


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(first=st.integers(5, 40), second=st.integers(5, 40), kind=st.sampled_from(["plain", "grouped", "total"]))
def test_another_batch_size_goes_on_from_the_same_example(tmp_path_factory, first, second, kind):
    def batches(size):
        sizes = {"total_length": 50 * size} if kind == "total" else {"size": size}
        return sw.Batches(torch.arange(500), lengths=None if kind == "plain" else LENGTHS, **sizes)

    folder = tmp_path_factory.mktemp("run")
    resumed = seen_by(batches(first), "3 steps", run_dir=folder) + seen_by(batches(second), "1 epoch", run_dir=folder)
    assert flat(resumed) == flat(seen_by(batches(first), "1 epoch"))


def test_the_batch_size_follows_a_schedule(tmp_path):
    np.save(tmp_path / "numbers.npy", np.arange(40))
    loaded_ahead = np.load(tmp_path / "numbers.npy", mmap_mode="r")
    batches = seen_by(sw.Batches(loaded_ahead, sw.piecewise(4, {"10 samples": 14})), "1 epoch")
    assert list(map(len, batches)) == [4, 4, 4, 14, 14]
    assert flat(batches) == flat(seen_by(sw.Batches(torch.arange(40), 40), "1 epoch"))


@pytest.mark.parametrize("lengths", [None, LENGTHS[:101], lambda number: LENGTHS[number]])
@pytest.mark.parametrize("size", [10, 7])
def test_drop_last_leaves_no_short_batch_and_other_examples_out_each_epoch(lengths, size):
    batches = sw.Batches(list(range(101)), size, lengths=lengths, drop_last=True)
    seen, steps = seen_by(batches, "3 epochs"), 101 // size
    assert list(map(len, seen)) == [size] * 3 * steps
    epochs = [frozenset(flat(seen[start : start + steps])) for start in range(0, len(seen), steps)]
    assert {len(epoch) for epoch in epochs} == {size * steps} and len(set(epochs)) == 3
    assert flat(evaluated(batches)) == list(range(101))


@pytest.mark.parametrize("lengths", [LENGTHS, lambda number: LENGTHS[number]])
@pytest.mark.parametrize("sizes", [{"size": 32}, {"size": 32, "micro_size": 5}, {"total_length": 1000}])
def test_a_micro_batch_has_a_token_budget_of_its_own(lengths, sizes):
    batches = sw.Batches(list(range(500)), lengths=lengths, micro_total_length=200, **sizes)
    pieces = seen_by(batches, "1 epoch")
    for piece in (*pieces, *evaluated(batches)):
        assert len(piece) * LENGTHS[piece].max() <= 200 and len(piece) <= sizes.get("micro_size", 500)
    assert max(map(len, pieces)) >= 5
    assert flat(pieces) == flat(seen_by(sw.Batches(list(range(500)), lengths=lengths, **sizes), "1 epoch"))


def test_evaluation_says_which_batch_a_micro_batch_belongs_to():
    micro_batches = sw.Batches(torch.arange(12), 4, 2).in_order(reader())
    assert [micro_batch.batch for _, micro_batch in micro_batches] == [0, 0, 1, 1, 2, 2]


def test_a_dead_loader_costs_no_example():
    trainer_process = os.getpid()

    class Fatal(list):
        def __getitem__(self, index):
            if index == 7 and os.getpid() != trainer_process:
                os._exit(1)
            return index

    with pytest.warns(sw.SamplewiseWarning, match="loader process died"):
        assert flat(seen_by(sw.Batches(Fatal(range(40)), 4, shuffle=False, loaders=2), "1 epoch")) == list(range(40))


def test_streams_carry_state_along_each_lane():
    model, tokens = problems.Recurrent(), problems.token_stream(61)
    lanes = [tokens[None, start : start + 21] for start in (0, 20, 40)]
    expected = np.mean([float(problems.next_token(model, (lane[:, :-1], lane[:, 1:]), None)["loss"]) for lane in lanes])
    assert_same(sw.Trainer(model, problems.next_token).evaluate(sw.Streams(tokens, 3, 6, 1))["loss"], float(expected))


def test_streams_reset_at_the_start_of_a_pass():
    model, fresh = problems.Recurrent(), []

    def objective(model, batch, state):
        fresh.append(state is None)
        return problems.next_token(model, batch, state)

    sw.Trainer(model, objective, problems.sgd(model)).fit(sw.Streams(problems.token_stream(61), 3, 8), until="2 epochs")
    assert fresh == [True, False, False] * 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sw.Batches([], 4), "empty"),
        (lambda: sw.Batches(torch.ones(4), 0), "size=0"),
        (lambda: sw.Batches((torch.ones(4), torch.ones(5)), 2), r"lengths \[4, 5\]"),
        (lambda: sw.Batches((torch.ones(2), [0, 1]), 2), "not a list"),
        (lambda: sw.Batches(torch.ones(4), 2, lengths=[1, 2]), "each of the 4"),
        (lambda: sw.Batches({1, 2}, 2), "cannot index"),
        (lambda: sw.Batches("train.parquet", 2), "sw.Shards"),
        (lambda: sw.Batches(torch.utils.data.DataLoader([1]), 2), "batches, not examples"),
        (lambda: sw.Batches(torch.ones(4), 2, micro_total_length=8), "pass lengths="),
        (lambda: sw.Batches(torch.ones(2), lengths=[1, 2], total_length=8, drop_last=True), "leave drop_last out"),
        (lambda: list(sw.Batches(torch.ones(4), 5, drop_last=True)), "leaves nothing"),
        (lambda: list(sw.Batches([{"ids": [1]}], 1, lengths="idz")), "did you mean 'ids'"),
        (lambda: list(sw.Batches([1, 2], 1, lengths=lambda example: 0.5)), "the length 0.5"),
        (lambda: list(sw.Batches([torch.ones(1), torch.ones(2)], 2)), "sw.pad"),
        (lambda: sw.Streams(torch.ones(4), 4, 2), "cannot fill"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(sw.UserError, match=message):
        build()
