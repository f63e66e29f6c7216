import errno
import json
import math
import random
import shutil
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch import nn

import samplewise as sw
from samplewise.runs import checkpoint_files, encoding
from tests import problems
from tests.problems import mlp, regression, sgd, squared_error
from tests.support import assert_same, assert_same_bits, logged, weights_of

FILES = ["manifest.json", "model.safetensors", "state.json", "state.safetensors"]


def train(folder, until="8 steps", count=40, model=None, **options):
    model = model or mlp(noisy=True)
    trainer = sw.Trainer(model, squared_error, sgd(model), run_dir=folder, **options)
    trainer.fit(sw.Batches(regression(count), 10), until=until, checkpoint_every="2 steps", report_every="1 step")
    return trainer


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def saved(folder):
    return sorted(path.name for path in folder.glob("checkpoints/*"))


def test_the_last_few_are_kept(tmp_path):
    train(tmp_path, keep=2)
    assert saved(tmp_path) == ["step-000000006", "step-000000008"]


def test_a_finished_run_is_left_alone_and_a_higher_until_continues_it(tmp_path):
    train(tmp_path / "run", "5 steps")
    before = contents(tmp_path)
    train(tmp_path / "run", "5 steps")
    assert contents(tmp_path) == before
    assert_same_bits(train(tmp_path / "run").model.state_dict(), train(tmp_path / "whole").model.state_dict())
    assert logged(tmp_path / "run") == logged(tmp_path / "whole")


def test_a_kill_after_the_last_checkpoint_still_gets_its_model_file(tmp_path):
    trainer = train(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    train(tmp_path)
    assert_same_bits(weights_of(tmp_path), trainer.model.state_dict())


def flip(path):
    content = bytearray(path.read_bytes())
    content[random.Random(path.name).randrange(len(content) // 2, len(content))] ^= 4
    path.write_bytes(content)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_damaged_checkpoint_is_passed_over(tmp_path, name, damage):
    train(tmp_path / "run", "6 steps")
    damage(tmp_path / "run/checkpoints/step-000000006" / name)
    with pytest.warns(sw.SamplewiseWarning, match="step-000000006.*using step-000000004"):
        trainer = train(tmp_path / "run")
    assert_same_bits(trainer.model.state_dict(), train(tmp_path / "whole").model.state_dict())
    assert logged(tmp_path / "run") == logged(tmp_path / "whole")
    assert "damaged-step-000000006" in saved(tmp_path / "run")


def test_no_flipped_bit_in_a_manifest_goes_unnoticed(tmp_path):
    train(tmp_path, "1 step")
    (path,) = tmp_path.glob("checkpoints/*/manifest.json")
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        with pytest.raises(sw.UserError):
            sw.load_weights(mlp(noisy=True), tmp_path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: [flip(path) for path in folder.glob("checkpoints/*/state.json")], "no checkpoint .* is usable"),
        (lambda folder: shutil.rmtree(folder / "checkpoints"), "holds a model but no checkpoint"),
        (
            lambda folder: (folder / "checkpoints/step-000000008/manifest.json").write_text('{"format_version": 4}'),
            "format version 4",
        ),
    ],
)
def test_a_run_that_cannot_go_on_is_never_started_over(tmp_path, spoil, message):
    train(tmp_path)
    spoil(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(sw.UserError, match=message):
        train(tmp_path, "20 steps")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": nn.Sequential(nn.Linear(4, 3))}, r"0.weight: shape \[8, 4\] in the run, shape \[3, 4\] here"),
        ({"count": 41}, "40 examples.*41 examples"),
        ({"seed": 1}, "seed: 0 in the run, 1 here"),
    ],
)
def test_another_run_is_refused_with_the_difference(tmp_path, change, message):
    train(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(sw.UserError, match=message):
        train(tmp_path, "20 steps", **change)
    assert contents(tmp_path) == before


def test_a_full_disk_leaves_the_earlier_checkpoints_whole(tmp_path, monkeypatch):
    def fill(tensors, path, **_):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    train(tmp_path / "run", "4 steps")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_files, "save_file", fill)
        with pytest.raises(sw.RunError, match=r"step-000000006.*the disk is full"):
            train(tmp_path / "run")
    assert saved(tmp_path / "run") == ["step-000000002", "step-000000004"]
    assert_same_bits(train(tmp_path / "run").model.state_dict(), train(tmp_path / "whole").model.state_dict())


def test_resuming_replays_no_data(tmp_path):
    class Watched(problems.Augmented):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    for until in ("30 steps", "31 steps"):
        read, model = [], mlp()
        batches = sw.Batches(Watched(40_000), 100)
        sw.Trainer(model, squared_error, sgd(model), run_dir=tmp_path).fit(batches, until=until)
    assert 100 <= len(read) <= 100 + 1024  # one batch, and the sample by which the data are recognised


def test_tied_weights_load_without_samplewise(tmp_path):
    model = problems.Tagger()
    sw.Trainer(model, problems.tagging, sgd(model), run_dir=tmp_path).save()
    assert not any(problems.Tagger().load_state_dict(weights_of(tmp_path)))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_channels_last_and_the_loss_scale_resume_to_the_bit(tmp_path, precision):
    def run(folder, until):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        learner = torch.optim.Adam(model.parameters())
        trainer = sw.Trainer(
            model,
            lambda model, x: 9 * sw.mean(model(x).float() ** 2),
            learner,
            run_dir=tmp_path / folder,
            precision=precision,
        )
        trainer.fit(sw.Batches(torch.randn(8, 3, 3, 3), 2), until=until)
        return model.state_dict(), trainer._precision.loss_scale.state_dict()

    run("stopped", "3 steps")
    assert_same_bits(run("stopped", "6 steps"), run("whole", "6 steps"))


def test_sparse_momentum_resumes_to_the_bit(tmp_path):
    def run(folder, until):
        model = problems.Tagger(sparse=True)
        trainer = sw.Trainer(model, problems.tagging, sgd(model, clip=sw.Value(0.01)), run_dir=tmp_path / folder)
        trainer.fit(sw.Batches(problems.sentences(), 4, 2, collate=sw.pad(0, problems.PAD)), until=until)
        return model.state_dict()

    run("stopped", "3 steps")
    assert_same_bits(run("stopped", "6 steps"), run("whole", "6 steps"))


def test_weights_that_do_not_match_are_reported(tmp_path):
    trained, model = train(tmp_path).model, mlp(noisy=True)
    model[4] = nn.Linear(8, 2).double()
    assert sw.load_weights(model, tmp_path, strict=False) == [
        "4.weight: shape [1, 8] in the run, shape [2, 8] here",
        "4.bias: shape [1] in the run, shape [2] here",
    ]
    assert_same_bits(model[0].weight, trained[0].weight)


def test_state_survives_as_json_and_tensors():
    plain = {1: (2.5, None), "b": [{3}, b"\0", deque([1], 4), -math.inf, 2**100], ("c", 4): {"tensor": True}}
    arrays = [
        np.arange(6, dtype=">u2").reshape(2, 3).T,
        np.float32(1.5),
        np.array(["a", "bc"]),
        np.zeros((0, 2)),
        np.array(3),
    ]
    tensors = {}
    text = json.dumps(encoding.encode([plain, arrays], tensors), allow_nan=False)
    decoded_plain, decoded_arrays = encoding.decode(json.loads(text), load(save(tensors)))
    assert decoded_plain == plain
    assert list(map(repr, decoded_arrays)) == list(map(repr, arrays))
    with pytest.raises(sw.UserError, match=r"state\.key is a object"):
        encoding.encode({"key": object()}, {})


def version_1_run(folder, until):
    model = mlp(noisy=True)
    learner = sw.Learner(torch.optim.AdamW(model.parameters(), eps=1e-3), lr=sw.cosine(0.01, over="12 steps"))
    trainer = sw.Trainer(model, squared_error, learner, run_dir=folder, keep=1, average="3 steps")
    data, plateau = sw.Batches(regression(), 10, 4), sw.Plateau(min_delta=9)
    trainer.fit(data, until=until, validation=data, validate_every="2 steps", callbacks=[plateau])
    return trainer


def test_a_run_in_format_version_1_opens_and_goes_on(tmp_path):
    """`version_1` was written by `version_1_run(folder, "6 steps")`. Never write it again."""
    folder = shutil.copytree(Path(__file__).parent / "version_1", tmp_path / "run")
    assert version_1_run(folder, "6 steps").resumed
    resumed, whole = version_1_run(folder, "12 steps"), version_1_run(tmp_path / "whole", "12 steps")
    assert_same(resumed.model.state_dict(), whole.model.state_dict())
    assert_same(weights_of(folder), weights_of(tmp_path / "whole"))
    assert [line["clock"] for line in logged(folder)] == [line["clock"] for line in logged(tmp_path / "whole")]


def test_a_torn_log_and_a_summary_that_cannot_be_read_do_not_stop_a_run(tmp_path):
    train(tmp_path, "4 steps")
    (tmp_path / "metrics.jsonl").write_bytes((tmp_path / "metrics.jsonl").read_bytes()[:-9])
    (tmp_path / "summary.json").write_text("[" * 100_000)
    train(tmp_path, "4 steps")
    train(tmp_path, "6 steps")
    assert [line["clock"]["steps"] for line in logged(tmp_path)] == [1, 2, 3, 5, 6]
