"""Finding the micro-batch size that fits, running out of memory, and deterministic kernels."""

import json

import pytest
import torch
from torch import nn

import samplewise as sw
from tests import problems
from tests.problems import PAD, mlp, regression, sgd, squared_error
from tests.support import assert_same_bits, cli, weights_of


def within(room, objective=squared_error, cost=len):
    def limited(model, batch):
        output = objective(model, batch)
        if cost(batch[0]) > room:
            raise torch.OutOfMemoryError(
                "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of"
            )
        return output

    return limited


def train(folder, micro_size, room=99, until="6 steps", examples=96):
    sw.setup(0)
    model = nn.Sequential(nn.BatchNorm1d(4), mlp(noisy=True)).double()
    data = sw.Batches(regression(examples), 32, micro_size)
    return sw.Trainer(model, within(room), sgd(model), run_dir=folder).fit(data, until=until, validation=data)


@pytest.mark.parametrize(
    ("room", "examples", "size"), [(13, 96, 13), (99, 96, 32), (31, 96, 30), (8, 97, 7), (2, 96, 2)]
)
def test_auto_is_the_run_of_the_largest_size_that_fits(room, examples, size, tmp_path, capsys):
    found = train(tmp_path / "auto", "auto", room, examples=examples)
    assert f"micro-batches of {size}," in capsys.readouterr().err
    assert found == train(tmp_path / "fixed", size, examples=examples)
    assert_same_bits(weights_of(tmp_path / "auto"), weights_of(tmp_path / "fixed"))


def test_a_resume_on_a_larger_device_keeps_the_size(tmp_path):
    train(tmp_path / "auto", "auto", 13, "3 steps")
    train(tmp_path / "auto", "auto", 99)
    train(tmp_path / "fixed", 13)
    assert_same_bits(weights_of(tmp_path / "auto"), weights_of(tmp_path / "fixed"))


@pytest.mark.parametrize("lengths", [None, "listed", lambda example: len(example[0])])
def test_the_search_uses_the_longest_example(lengths):
    model, examples = problems.Tagger(), problems.sentences(40)
    examples[17] = tuple(part.repeat(30)[:30] for part in examples[17])
    lengths = [len(tokens) for tokens, _ in examples] if lengths == "listed" else lengths
    trainer = sw.Trainer(model, within(200, problems.tagging, torch.numel), sgd(model))
    trainer.fit(sw.Batches(examples, 20, "auto", lengths=lengths, collate=sw.pad(0, PAD)), until="1 epoch")
    assert trainer._state.course.micro_size == (6 if lengths is None else 5)


def test_evaluation_and_prediction_find_a_size_too():
    model, auto, whole = mlp(), sw.Batches(regression(), 32, "auto"), sw.Batches(regression(), 32)
    trainer = sw.Trainer(model, within(5))
    assert trainer.evaluate(auto) == pytest.approx(sw.Trainer(model, squared_error).evaluate(whole))
    torch.testing.assert_close(trainer.predict(auto, within(5)), trainer.predict(whole, squared_error))


def test_running_out_of_memory_names_the_cure_and_loses_no_checkpoint(tmp_path):
    train(tmp_path / "run", 8, until="3 steps")
    with pytest.raises(torch.OutOfMemoryError, match=r"at step 4 .*smaller micro_size or 'auto'"):
        train(tmp_path / "run", 16, room=9)
    train(tmp_path / "run", 8)
    train(tmp_path / "whole", 8)
    assert_same_bits(weights_of(tmp_path / "run"), weights_of(tmp_path / "whole"))
    with pytest.raises(sw.RunError, match="not even one example fits"):
        model = mlp()
        sw.Trainer(model, within(0), sgd(model)).fit(sw.Batches(regression(), 8, "auto"), until="1 step")


def test_the_flags(tmp_path):
    for steps in (2, 4):
        said = cli("train", "image", "--micro-batch", "auto", "--until", f"{steps} steps", "--run", tmp_path).err
        assert "micro-batches of" in said
    assert "accuracy" in json.loads(cli("eval", tmp_path, "--json").out)


def test_an_operation_without_a_deterministic_kernel_is_named():
    def objective(model, batch):
        return squared_error(model, batch) + torch.zeros(2).put_(torch.tensor([0]), torch.ones(1)).sum()

    model = mlp()
    try:
        sw.setup(0, deterministic=True)
        with pytest.raises(sw.RunError, match="put_ has no deterministic kernel"):
            sw.Trainer(model, objective, sgd(model)).fit(sw.Batches(regression(), 8), until="1 step")
    finally:
        torch.use_deterministic_algorithms(False)
