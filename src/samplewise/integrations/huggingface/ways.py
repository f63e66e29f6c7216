"""Which short cuts a model allows. No attribute tells, so each is tried once, beside the model's plain pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from samplewise.integrations.huggingface.attention import TreeLayout
from samplewise.integrations.huggingface.heads import Head, find_head, wide
from samplewise.integrations.huggingface.lean.layers import LeanLayers
from samplewise.integrations.huggingface.trees import Tree
from samplewise.products import expect_new_shapes

_HALF = 4
_NARROW = (torch.bfloat16, torch.float16)
_ROWS = np.array([[1, 2, 3, 4, 5, 6], [1, 2, 3, 7, 0, 5], [1, 2, 6, 6, 3, 1]])


class Draws(IntEnum):
    NOTHING = 0
    DROPOUT = 1
    """Rows that shared a beginning would share its masks."""
    MORE = 2
    """Such as noise, whose draws follow the shapes of the tensors."""


@dataclass
class Ways:
    head: Head | None = None
    takes_trees: bool = False
    lean_layers: LeanLayers = field(default_factory=LeanLayers)
    draws: dict[tuple[bool, bool], Draws] = field(default_factory=dict)
    """What the latest pass drew, by whether the model was in training mode, and whether a gradient was wanted."""


_known: WeakKeyDictionary[Any, Ways] = WeakKeyDictionary()
_apart: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def learns_prompt(model: Any) -> bool:
    return hasattr(model, "active_peft_config") and bool(model.active_peft_config.is_prompt_learning)


def ways_of(model: Any) -> Ways:
    if torch.compiler.is_compiling() or learns_prompt(model):
        return Ways()
    base = base_of(model)
    ways = _known.get(base)
    if ways is None or (ways.head is not None and ways.head.layer is not base.get_output_embeddings()):
        expect_new_shapes()
        with _on_trial(model) as arithmetic:
            ways = _known[base] = _try_ways(model, base, arithmetic)
    return ways


def _try_ways(model: Any, base: Any, arithmetic: "_InFloat32") -> Ways:
    ways, words = Ways(lean_layers=LeanLayers(model.modules())), base.config.get_text_config().vocab_size
    rows = (_ROWS + words // 8) % words  # the first tokens are special, and some models are very sensitive to those

    def plain(tokens: np.ndarray) -> Tensor:
        return wide(model(input_ids=torch.tensor(tokens, device=model.device), use_cache=False).logits)

    def as_tree(tokens: np.ndarray, stride: int = 1) -> Tensor:
        tree = Tree([np.stack([row, stride * np.arange(len(row))], 1) for row in tokens])
        inputs = (torch.tensor(each, device=model.device) for each in (tree.tokens, tree.positions))
        return wide(TreeLayout(tree).run(model, base.config, *inputs).logits)[0, np.stack(tree.paths)]

    # An architecture may fail in any way on inputs that it was not written for. It then takes the plain way.
    with suppress(Exception), ways.lean_layers.used(model):
        ways.head = find_head(base.get_output_embeddings(), partial(plain, rows))
    headless = nullcontext() if ways.head is None else ways.head.replaced(lambda _, hidden: hidden)
    with suppress(Exception), ways.lean_layers.used(model), headless:
        expected, found, changed = plain(rows), as_tree(rows), rows.copy()
        changed[0, 3:] = rows[0, :2:-1]  # this branch still comes first, so a recurrent layer carries it to the others
        moved, rounding = (as_tree(changed) - found).abs(), arithmetic.rounding
        ways.takes_trees = bool(
            (found - expected).norm() <= 8 * rounding * (expected - expected.mean(-1, keepdim=True)).norm()
            and moved[1:].max() <= rounding * moved[0].max()
            and not torch.equal(as_tree(rows, stride=2), found)  # or else it counts the tokens itself
        )
    return ways


class _InFloat32(TorchFunctionMode):
    """Widens 16-bit weights as they are used. Their rounding could hide a difference, or grow into one."""

    _coarsest = torch.float32

    @property
    def rounding(self) -> float:
        """Experts see the tokens in other groups each time. A model may also cast its results to 16 bits itself."""
        return float(torch.finfo(self._coarsest).eps ** 0.5 / (4 if self._coarsest in _NARROW else 32))

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords, name = keywords or {}, getattr(function, "__name__", "")
        is_wide = any(isinstance(x, Tensor) and x.dtype is torch.float32 for x in (*arguments, *keywords.values()))
        if not is_wide or name.endswith("_") != name.endswith("__") or name.startswith("__set"):
            result = function(*arguments, **keywords)
            return wide(result) if function is F.embedding else result
        result = function(*map(_widened, arguments), **{key: _widened(each) for key, each in keywords.items()})
        if isinstance(result, Tensor) and result.dtype in _NARROW:
            self._coarsest = result.dtype
        return result


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _NARROW else value


def keeps_documents_apart(model: Any) -> bool:
    """Whether the model's own attention stops where `position_ids` start again.

    Most causal models do that, but recurrent ones, encoders and some older ones do not.
    """
    positions = torch.arange(_HALF, device=model.device).repeat(2)[None]
    options = {"use_cache": False} if model.can_generate() else {}

    def logits_after(first: int) -> Tensor:
        tokens = torch.cat([first + torch.arange(_HALF), torch.arange(_HALF)]).to(model.device)[None]
        logits: Tensor = model(input_ids=tokens % words, position_ids=positions, **options).logits
        return logits[0]

    if (base := base_of(model)) not in _apart:
        words = base.config.get_text_config().vocab_size
        with _on_trial(model) as arithmetic:
            change = (logits_after(2) - logits_after(7)).abs()
        _apart[base] = change.ndim == 2 and bool(change[-_HALF:].max() <= arithmetic.rounding * change[:-_HALF].max())
    return _apart[base]


def fitting_draws(model: Any, passes: Mapping[Draws, Callable[[], Tensor | None]]) -> Tensor:
    """Return the result of the pass that is made for what the model draws. A pass that finds more may return None."""
    known, key = ways_of(model).draws, (model.training, torch.is_grad_enabled())
    before = torch.get_rng_state()
    while True:
        assumed = known.get(key, Draws.NOTHING)
        result = passes[assumed]()
        drew = not torch.equal(before, torch.get_rng_state())
        if result is not None and drew == (assumed is not Draws.NOTHING):
            return result
        del result
        known[key] = Draws(assumed + 1) if drew else Draws.NOTHING
        torch.set_rng_state(before)


@contextmanager
def in_eval_mode(model: Any) -> Iterator[None]:
    """A model's own `train` may do more than switch modes, such as fetch kernels."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            vars(module)["training"] = False
        yield
    finally:
        for module in training:
            vars(module)["training"] = True


def keep_four_bit_layers(model: Any) -> None:
    """In eval mode on some CPUs, these repack themselves into a form that has no gradient, and is merged wrongly."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False


@contextmanager
def _on_trial(model: Any) -> Iterator[_InFloat32]:
    """Without dropout or autocast, and leaving the run's random numbers alone."""
    device = model.device
    keep_four_bit_layers(model)
    with (
        in_eval_mode(model),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        _InFloat32() as arithmetic,
    ):
        yield arithmetic
