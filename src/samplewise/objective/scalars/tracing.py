"""Noting how the scalars of a forward pass are computed."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from samplewise.tensors import Number

OPERATIONS: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for name in ("sub", "mul", "div", "pow", "neg", "exp", "log", "log2", "log10", "sqrt", "square", "clamp_min")
}
"""The arithmetic on scalars that is followed."""
OPERATIONS["add"] = lambda first, *others: sum(others, first)
_ALIASES = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
_REFLECTED = ("radd", "rsub", "rmul", "rdiv", "rtruediv", "rpow")
_IN_PLACE = ("add_", "sub_", "mul_", "div_", "neg_", "clamp_", "clamp_min_")
_IN_PLACE += ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")  # type: ignore[assignment]
_KEEP_THE_VALUE = ("float", "double", "half", "bfloat16", "to", "type", "type_as", "cpu", "cuda", "clone", "detach")
_KEEP_THE_VALUE += ("squeeze", "contiguous")  # type: ignore[assignment]


def _signature(name: str) -> tuple[list[str], dict[str, Any]]:
    parameters = inspect.signature(getattr(F, name)).parameters
    return [*parameters], {name: each.default for name, each in parameters.items() if each.default is not each.empty}


_LOSSES = {name: _signature(name) for name, each in vars(F).items() if inspect.isfunction(each) and name[0] != "_"}
_LOSSES = {name: signature for name, signature in _LOSSES.items() if "reduction" in signature[1]}
"""The arguments and defaults of torch's loss functions."""


@dataclass(slots=True)
class Node:
    """A scalar, and where it came from."""

    operation: str
    """One of `OPERATIONS`; "mean", "sum" or "number"; or the name of any other function."""
    value: Number
    operands: tuple["Node", ...] = ()
    """Those of the arithmetic."""
    count: Number = 0
    """A mean's denominator, up to a constant factor. For another function of a tensor, the size of that."""


class _Call(NamedTuple):
    name: str
    result: Tensor
    operands: list[Any]
    count: Any
    earlier: Tensor | None
    """What the result was before the call changed it in place."""


class Tape(TorchFunctionMode):
    """Records the calls that return a scalar. It only appends to a list, so `torch.compile` can trace through it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if arguments and isinstance(arguments[0], Tensor) and not arguments[0].ndim:
            return self._on_scalar(function, arguments, keywords)
        result = function(*arguments, **keywords)
        if isinstance(result, Tensor):
            if not result.ndim:
                self._note_reduction(function, result, arguments, keywords)
            elif function is torch.stack and result.ndim == 1:
                self.calls.append(("stack", result, [*(arguments[0] if arguments else keywords["tensors"])], 0, None))
        return result

    def nodes(self) -> Callable[[Tensor], Node]:
        """Return what gives the expression of any scalar."""
        known: dict[int, Node] = {}

        def node_of(value: Any) -> Node:
            if not isinstance(value, Tensor):
                return Node("number", value)
            return known.get(id(value)) or known.setdefault(id(value), Node("given", value))

        for call in map(_Call._make, self.calls):
            operands = [*map(node_of, call.operands)]
            if call.earlier is not None:
                operands[0].value = call.earlier
            known[id(call.result)] = _node(call, operands)
        return node_of

    def _on_scalar(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        earlier = arguments[0].clone() if name in _IN_PLACE else None
        if torch.compiler.is_compiling() and name in ("div", "__truediv__", "true_divide") and not keywords:
            result = _divide_safely(arguments[0], arguments[1])
        else:
            result = function(*arguments, **keywords)
        if isinstance(result, Tensor) and not result.ndim and (earlier is not None or result is not arguments[0]):
            operands = [*arguments]
            if name in ("clamp", "clamp_", "clamp_min", "clamp_min_") and "min" in keywords and len(keywords) == 1:
                operands.append(keywords["min"])
            elif name in _KEEP_THE_VALUE:
                operands = operands[:1]
            elif keywords or not all(_is_scalar(each) for each in operands):
                name, operands = f"other {name}", operands[:1] if earlier is not None else []
            self.calls.append((name, result, operands, 0, earlier))
        return result

    def _note_reduction(self, function: Any, result: Tensor, arguments: Any, keywords: dict[str, Any]) -> None:
        name = getattr(function, "__name__", "")
        first = arguments[0] if arguments else keywords.get("input")
        if name in _LOSSES:
            names, defaults = _LOSSES[name]
            options = {**defaults, **{names[place]: each for place, each in enumerate(arguments)}, **keywords}
            scores, targets, is_sum = options[names[0]], options[names[1]], options["reduction"] == "sum"
            count = scores.numel() if is_sum else _denominator(name, scores, targets, options)
            self.calls.append(("sum" if is_sum else "mean", result, [], count, None))
        elif not isinstance(first, Tensor):
            # A scalar on the right of a number, as in `torch.mul(2, loss)`, or one that is made from nothing.
            operands = [*arguments] if not keywords and all(_is_scalar(each) for each in arguments) else []
            self.calls.append((name, result, operands, 0, None))
        else:  # the operand may be a stack of scalars
            operands = [first] if first.ndim == 1 and name in ("mean", "sum") else []
            self.calls.append((name, result, operands, first.numel(), None))


def _node(call: _Call, operands: list[Node]) -> Node:
    name = call.name.strip("_")
    if name in _REFLECTED:
        name, operands = name[1:], operands[::-1]
    name = name[1:] if call.name in _IN_PLACE and call.name.startswith("__") else name
    name = "clamp_min" if name == "clamp" and len(operands) == 2 else _ALIASES.get(name, name)
    if name in ("mean", "sum") and operands and operands[0].operation == "stack":
        return _of_stack(name, call.result, operands[0].operands)
    if name in (*_KEEP_THE_VALUE, "mean", "sum") and operands and not call.count and _is_scalar(operands[0].value):
        name, operands = "mul", [operands[0], Node("number", 1)]
    if name not in OPERATIONS and name != "stack":
        return Node(name, call.result, (), call.count)
    if call.result.requires_grad and not any(map(needs_gradient, operands)):
        return Node("custom function", call.result)  # its operands would pass no gradient on
    if name == "add" and operands[0].operation == "add":  # a loop over a model's tensors would make a deep chain
        operands = [*operands[0].operands, *operands[1:]]
    return Node(name, call.result, tuple(operands))


def _of_stack(name: str, result: Tensor, members: Sequence[Node]) -> Node:
    total = Node("add", torch.stack([torch.as_tensor(member.value) for member in members]).sum(), (*members,))
    return Node("div", result, (total, Node("number", len(members) if name == "mean" else 1)))


def needs_gradient(node: Node) -> bool:
    return isinstance(node.value, Tensor) and node.value.requires_grad


def _is_scalar(value: object) -> bool:
    return not value.ndim if isinstance(value, Tensor) else isinstance(value, int | float)


def _divide_safely(total: Tensor, count: Any) -> Any:
    """A compiled backward pass also runs from the outputs that nobody uses, with zeros, and 0 / 0 would spread NaN."""
    if not isinstance(count, Tensor):
        return total / count
    return torch.where(count == 0, (total / count).detach(), total / torch.where(count == 0, 1, count))


def _denominator(name: str, scores: Tensor, targets: Tensor, options: dict[str, Any]) -> Any:
    """Return what one of torch's loss functions has divided by. For a loss per row, any multiple of the rows serves."""
    weight = options.get("weight")
    if name in ("cross_entropy", "nll_loss") and not targets.is_floating_point():
        is_scored = targets != options["ignore_index"]
        return is_scored.sum() if weight is None else (weight[targets * is_scored] * is_scored).sum().detach()
    if name == "ctc_loss":
        return scores.shape[1] if scores.ndim == 3 else 1
    if options["reduction"] == "batchmean":
        return scores.shape[0]
    if name in ("mse_loss", "l1_loss") and weight is not None:
        return weight.sum().detach()
    return max(scores.numel(), targets.numel())
