"""`samplewise export`: the file computes what the model does at any size, or there is no file and a reason."""

import sys

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import samplewise as sw
from samplewise.cli.export import write_export
from samplewise.cli.export.trials import difference
from tests.support import ROOT, cli

AXES = {"x": {0: "batch", 1: "time"}}
EXPORT = """

def export(run):
    model = run.load(build_model(run))
    return sw.Export(
        model,
        inputs={"angles": examples(5)[0]},
        outputs=["sines"],
        dynamic={"angles": {0: "batch"}},
        documents={"labels.txt": "sinus é\\n"},
    )
"""


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.dropout = nn.Embedding(9, 4), nn.Dropout(0.5)
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, tokens):
        hidden = self.lstm(self.dropout(self.embed(tokens)))[0]
        return hidden, hidden.mean(1).argmax(1)


def export_of(function, **changes):
    parts = {"inputs": {"x": torch.randn(3, 6)}, "outputs": ["y"], "dynamic": AXES}
    return sw.Export(Function(function), **parts | changes)


def trained(folder, export=EXPORT):
    recipe = folder / "sine.py"
    recipe.write_text((ROOT / "examples/own_recipe.py").read_text() + export, encoding="utf-8")
    cli("train", recipe, "--run", folder / "run", "--until", "5 steps")
    return folder / "run"


def test_the_file_predicts_as_the_run_does(tmp_path):
    run = trained(tmp_path)
    done = cli("export", run)
    assert done.out.splitlines() == [str(run / "export/model.onnx"), str(run / "export/labels.txt")]
    assert "float32[batch, 1]" in done.err and "onnxruntime agrees with PyTorch" in done.err
    assert (run / "export/labels.txt").read_text(encoding="utf-8") == "sinus é\n"
    [sines] = onnxruntime.InferenceSession(run / "export/model.onnx").run(None, {"angles": np.float32([[1.0]])})
    assert sines.item() == pytest.approx(float(cli("predict", run, "1.0").out.split()[1]), abs=1e-5)


def test_out_names_a_file_or_a_folder_and_replaces_nothing_foreign(tmp_path):
    run, out = trained(tmp_path), tmp_path / "my modèles"
    for _ in range(2):
        cli("export", run, "--out", out / "sine.onnx")
    assert sorted(path.name for path in out.iterdir()) == ["sine.labels.txt", "sine.onnx"]
    (out / "labels.txt").write_text("mine")
    assert "would be replaced" in cli("export", run, "--out", out, status=2).err
    assert "is a file" in cli("export", run, "--out", out / "labels.txt", status=2).err
    assert (out / "labels.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("export", "message"),
    [
        ("\nglobals().pop('export', None)\n", "define it as a function export(run)"),
        ("\ndef export(run):\n    return build_model(run)\n", "return an sw.Export"),
    ],
)
def test_a_recipe_without_a_proper_export_is_told_what_to_write(tmp_path, export, message):
    assert message in cli("export", trained(tmp_path, export), status=2).err


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "'export' extra" in cli("export", trained(tmp_path), status=2).err


def test_batch_and_time_are_dynamic_and_dropout_is_off(tmp_path):
    model = Tagger()
    export = sw.Export(model, inputs={"x": torch.randint(9, (1, 5))}, outputs=["hidden", "tag"], dynamic=AXES)
    session = onnxruntime.InferenceSession(*write_export(export, tmp_path))
    shapes = [each.shape for each in (*session.get_inputs(), *session.get_outputs())]
    assert shapes == [["batch", "time"], ["batch", "time", 3], ["batch"]]
    tokens = torch.randint(9, (11, 37))
    outputs = session.run(None, {"x": tokens.numpy()})
    torch.testing.assert_close(tuple(map(torch.from_numpy, outputs)), model.eval()(tokens))


def test_a_size_that_tracing_would_freeze_stays_dynamic(tmp_path):
    [path] = write_export(export_of(lambda x: x.sum(0) / len(x)), tmp_path)
    x = np.arange(14, dtype=np.float32).reshape(7, 2)
    np.testing.assert_allclose(onnxruntime.InferenceSession(path).run(None, {"x": x})[0], x.mean(0), rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.linalg.qr(x).R, "linalg_qr"),
        (lambda x: x * 2 if x.shape[1] > 10 else x, "time 18, 'y' differs from PyTorch's"),
        (lambda x: torch.from_numpy(np.sort(x.numpy())), "with TorchScript"),
        (lambda x: x + torch.randn_like(x), "another 'y' each time"),
        (lambda x: x.view(-1, 1, 6) + x[:, None], "dynamic 'time' axis"),
        (lambda x: x @ x, "fails on its example"),
        (lambda x: (x - 100).log(), "'y' holds NaN"),
    ],
)
def test_a_model_that_cannot_be_exported_gets_the_reason_and_no_file(tmp_path, function, message):
    with pytest.raises(sw.RunError, match=message):
        write_export(export_of(function), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": [torch.ones(2, 2)]}, "an example tensor for each input"),
        ({"outputs": "y"}, r"outputs=\['y'\]"),
        ({"outputs": ["x"]}, "two tensors named 'x'"),
        ({"outputs": ["y", "z"]}, "one tensor per name"),
        ({"dynamic": {"X": {0: "batch"}}}, "did you mean 'x'"),
        ({"dynamic": {"x": {2: "time"}}}, "nothing along axis 2"),
        ({"dynamic": {"x": {0: "side", 1: "side"}}}, "has size 6 in 'x', and 3 before"),
        ({"documents": {"../labels.txt": ""}}, "a plain file name"),
    ],
)
def test_a_mistake_in_the_description_is_named(tmp_path, changes, message):
    with pytest.raises(sw.UserError, match=message):
        write_export(export_of(torch.tanh, **changes), tmp_path)


def test_neither_a_mask_nor_nan_hides_a_difference():
    expected = torch.tensor([1.0, -1e9, -torch.inf])
    assert difference(expected, expected) == 0
    assert difference(torch.tensor([1.5, -1e9, -torch.inf]), expected) == 0.5
    assert difference(torch.tensor([torch.nan, -1e9, -torch.inf]), expected) == torch.inf
    assert difference(torch.tensor([1.0, -1e9, 0.0]), expected) == torch.inf
    assert difference(torch.tensor([100_000]), torch.tensor([100_001])) == 1
