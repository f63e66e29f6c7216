"""`samplewise export`: an ONNX file is written only once onnxruntime has given PyTorch's results with it."""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from samplewise.cli.export.exporters import EXPORTERS
from samplewise.cli.export.folders import put_in_place
from samplewise.cli.export.trials import TOLERANCE, Trial, difference, output_shapes, reason, run_trials
from samplewise.errors import RunError, UserError, require
from samplewise.recipe.export import Export

Shapes = Mapping[str, Sequence[int | str]]


def write_export(export: Export, out: Path) -> list[Path]:
    """Write the model and its documents, and return their paths. `out` is a folder, or the name of the ONNX file."""
    onnx, runtime = require("onnx", extra="export"), require("onnxruntime", extra="export")
    target, prefix = _place(out)
    export.model.cpu().eval()
    trials = run_trials(export)
    shapes = output_shapes(trials) | {
        name: [export.dynamic.get(name, {}).get(axis, size) for axis, size in enumerate(example.shape)]
        for name, example in export.inputs.items()
    }
    # A hidden folder on the same disk: its files can be moved into place whole.
    nearest = next(folder for folder in target.absolute().parents if folder.exists())
    failures = []
    for name, exporter in EXPORTERS.items():
        with tempfile.TemporaryDirectory(prefix=".export-", dir=nearest) as scratch:
            draft = Path(scratch, target.name)
            try:
                exporter(export, trials[0], draft)
                _declare(onnx, draft, shapes)
                session = _open(runtime, draft)
                worst = max(_verify(session, trial) for trial in trials)
            except Exception as error:  # the exporters raise errors of every kind
                failures.append(f"\n  with {name}: {reason(error)}")
                continue
            signature = _signature(session, trials[0], shapes)
            print(signature, _agreement(trials, worst), sep="\n", file=sys.stderr)
            usage = f"# {target.name}\n\n```text\n{signature}\n```\n\n{export.instructions.strip()}\n"
            documents = {"usage.md": usage} if export.instructions else {}
            for document, text in (documents | dict(export.documents)).items():
                Path(scratch, prefix + document).write_bytes(text.encode())
            # Beyond 2 GB, the weights are in files of their own.
            files = sorted(Path(scratch).iterdir(), key=lambda file: (file != draft, file))
            return put_in_place({target.with_name(file.name): file for file in files})
    raise RunError(f"the model cannot be exported, and nothing was written{''.join(failures)}")


def _place(out: Path) -> tuple[Path, str]:
    """Return the model's path, and what the names of its documents begin with."""
    if out.suffix.lower() == ".onnx" and not out.is_dir():
        target, prefix = out, f"{out.stem}."
    else:
        target, prefix = out / "model.onnx", ""
    for folder in target.parents:
        if folder.is_file():
            raise UserError(f"{folder} is a file; give --out a folder, or a name that ends in .onnx")
    return target, prefix


def _declare(onnx: Any, path: Path, shapes: Shapes) -> None:
    """State the shapes that the trials showed. The exporters make up names, and at times state a wrong size."""
    model = onnx.load(path, load_external_data=False)
    for value in (*model.graph.input, *model.graph.output):
        kind = value.type.tensor_type.elem_type
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, shapes[value.name]))
    del model.graph.value_info[:]
    _strip_notes(model)
    onnx.save(model, path)


def _strip_notes(message: Any) -> None:
    """The exporters note each operation's stack trace, which holds the paths of this machine."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.name in ("graph", "g") and message.HasField(field.name):
            _strip_notes(getattr(message, field.name))
        elif field.message_type and field.name in ("functions", "node", "attribute", "graphs", "input", "output"):
            for each in getattr(message, field.name):
                _strip_notes(each)


def _open(runtime: Any, path: Path) -> Any:
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # errors reach us as exceptions
    options.intra_op_num_threads = torch.get_num_threads()
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _verify(session: Any, trial: Trial) -> float:
    """Return the largest difference from PyTorch."""
    feed = {each.name: trial.inputs[each.name].numpy() for each in session.get_inputs()}
    try:
        outputs = session.run(list(trial.outputs), feed)
    except Exception as error:
        raise ValueError(f"at {trial}, onnxruntime fails: {reason(error)}") from None
    worst = 0.0
    for (name, expected), actual in zip(trial.outputs.items(), map(torch.as_tensor, outputs), strict=True):
        if actual.shape != expected.shape:
            raise ValueError(f"at {trial}, {name!r} has shape {list(actual.shape)}, not {list(expected.shape)}")
        if (worst := max(worst, difference(actual, expected))) > TOLERANCE:
            raise ValueError(f"at {trial}, {name!r} differs from PyTorch's by {worst:.2g} of its largest value")
    return worst


def _signature(session: Any, example: Trial, shapes: Shapes) -> str:
    used = {each.name for each in session.get_inputs()}
    tensors = example.inputs | example.outputs
    width = max(map(len, tensors))
    lines = [
        f"{'input ' if name in used else 'output'}  {name:{width}}  "
        f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(map(str, shapes[name]))}]"
        for name, tensor in tensors.items()
        if name in used or name in example.outputs
    ]
    return "\n".join(lines)


def _agreement(trials: list[Trial], worst: float) -> str:
    sizes = "; ".join(
        f"{axis} {', '.join(map(str, sorted({trial.sizes[axis] for trial in trials})))}" for axis in trials[0].sizes
    )
    return f"onnxruntime agrees with PyTorch to {worst:.1e} at {sizes or 'the example'}"
