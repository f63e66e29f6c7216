"""What a recipe's `export(run)` hands to `samplewise export`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path, PurePath

from torch import Tensor, nn

from samplewise.errors import UserError, suggest


@dataclass(frozen=True)
class Export:
    """A trained model as it is to be deployed: tensors in, tensors out."""

    model: nn.Module
    """Takes the inputs in their order, and returns a tensor or a tuple of them."""
    _: KW_ONLY
    inputs: Mapping[str, Tensor]
    """An example of each input, by name. The file is verified on these values, so zeros prove little."""
    outputs: Sequence[str]
    """A name for each tensor that the model returns."""
    dynamic: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    """The axes whose size may vary, as in {"tokens": {0: "batch", 1: "time"}}. Axes of one name have one size."""
    documents: Mapping[str, str] = field(default_factory=dict)
    """Text files to write beside the model, by name: its labels, or its vocabulary."""
    instructions: str = ""
    """How to prepare the inputs and read the outputs, in Markdown. It is written to `usage.md`, below their shapes."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise UserError(f"Export got a {type(self.model).__name__} as its model; wrap it in an nn.Module")
        if not isinstance(self.inputs, Mapping) or not all(isinstance(each, Tensor) for each in self.inputs.values()):
            raise UserError("Export needs an example tensor for each input; write inputs={'name': tensor}")
        if isinstance(self.outputs, str):
            raise UserError(f"Export needs a name for each output; write outputs=[{self.outputs!r}]")
        names = [*self.inputs, *self.outputs]
        for name in names:
            if names.count(name) > 1:
                raise UserError(f"Export has two tensors named {name!r}, and ONNX allows one; rename an output")
        for name in self.documents:
            if PurePath(name).name != name or name.startswith(".") or name.endswith(".onnx") or not name:
                raise UserError(f"Export has a document named {name!r}; give a plain file name, such as 'labels.txt'")
        self._check_axes()

    def _check_axes(self) -> None:
        sizes: dict[str, int] = {}
        for name, axes in self.dynamic.items():
            if name not in (*self.inputs, *self.outputs):
                raise UserError(
                    f"Export has dynamic axes for {name!r}, which is not an input; {suggest(name, self.inputs)}"
                )
            for axis, label in axes.items() if name in self.inputs else ():
                shape = list(self.inputs[name].shape)
                if axis not in range(len(shape)) or not shape[axis]:
                    raise UserError(
                        f"Export: the example of {name!r} has shape {shape}, with nothing along axis {axis}; "
                        "count axes from 0, and give an example that is not empty"
                    )
                if sizes.setdefault(label, shape[axis]) != shape[axis]:
                    raise UserError(
                        f"Export: the axis {label!r} has size {shape[axis]} in {name!r}, and {sizes[label]} before; "
                        "give the examples one size, or the axes two names"
                    )


@dataclass(frozen=True)
class ExportFolder:
    """A trained model in the files of its own library, in place of ONNX."""

    write: Callable[[Path], object]
    """Writes the files into the empty folder that it is given."""
