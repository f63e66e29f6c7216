"""One-layer, batch-first LSTMs and GRUs, with passes of their own where PyTorch's are slow on the CPU.

PyTorch adds to the weights' gradients at every time step. Here the loop over time has one product a step, and the
inputs' projection and all the weights' gradients are each one product over the whole sequence. The gates and the
state stay in float32 under autocast.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.recipes._shared.kernels import is_eager_on_cpu, product_type, wide_type

_WIDEST_IN_CACHE = 300
"""oneDNN's fused LSTM wins while its gradients fit in a core's cache."""


class GRU(nn.GRU):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(inputs, width, batch_first=True)

    def forward(self, inputs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        if not is_eager_on_cpu(inputs):
            return super().forward(inputs, state)
        first = inputs.new_zeros(len(inputs), self.hidden_size) if state is None else state[0]
        weight_ih, weight_hh, bias_ih, bias_hh = weights = self.all_weights[0]
        if inputs.shape[1] == 1:
            states = torch.gru_cell(inputs[:, 0], first, *weights)[None]
        else:
            given = _projected(inputs, weight_ih, bias_ih)
            weight, bias = weight_hh.to(given.dtype), bias_hh.to(given.dtype)
            states = _GRUSteps.apply(given, first, weight, bias)  # type: ignore[no-untyped-call]
        return states.transpose(0, 1), states[-1:]


class LSTM(nn.LSTM):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(inputs, width, batch_first=True)

    def forward(  # type: ignore[override]
        self, inputs: Tensor, state: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if not is_eager_on_cpu(inputs):
            return super().forward(inputs, state)
        first = state[0][0], state[1][0]
        weight_ih, weight_hh, bias_ih, bias_hh = weights = self.all_weights[0]
        if inputs.shape[1] == 1:  # oneDNN would lay the weights out anew for each token
            hidden, cell = torch.lstm_cell(inputs[:, 0], first, *weights)
            return hidden[:, None], (hidden[None], cell[None])
        is_narrow = product_type(weight_hh) is torch.bfloat16
        if not (is_narrow and self.hidden_size > _WIDEST_IN_CACHE and torch.is_grad_enabled()):
            return super().forward(inputs, state)
        given = _projected(inputs, weight_ih, bias_ih + bias_hh)
        weight = weight_hh.to(given.dtype)
        states, cell = LSTMSteps.apply(given, *first, weight)  # type: ignore[no-untyped-call]
        return states.transpose(0, 1), (states[-1:], cell[None])


def _projected(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return [time, batch, gates * width]."""
    return F.linear(inputs.transpose(0, 1).to(product_type(weight)).contiguous(), weight, bias)


def _tanh_(values: Tensor) -> Tensor:
    """PyTorch's sigmoid is ten times as fast as its tanh."""
    return values.add_(values).sigmoid_().mul_(2).sub_(1)


def _sigmoid_slope(result: Tensor) -> Tensor:
    return torch.addcmul(result, result, result, value=-1)


def _times_tanh_slope(factor: Tensor, result: Tensor) -> Tensor:
    return torch.addcmul(factor, factor * result, result, value=-1)


class _GRUSteps(torch.autograd.Function):
    """r, z = sigmoid(given + W h + b);  n = tanh(given + r (W h + b));  h' = n + z (h - n)."""

    @staticmethod
    def forward(context: Any, given: Tensor, first: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        (time, batch, _), width, wide = given.shape, first.shape[1], wide_type(given.dtype)
        gates = given.new_empty(time, batch, 3, width, dtype=wide)  # r, z, and the W h + b of n
        news, states = gates.new_empty(time, batch, width), gates.new_empty(time + 1, batch, width)
        states[0], transposed = first, weight.T.contiguous()
        for step, (own, gate, new) in enumerate(zip(given.unflatten(2, (3, width)), gates, news, strict=True)):
            own = own.to(wide)
            gate.flatten(1).copy_(torch.addmm(bias, states[step].to(weight.dtype), transposed))
            gate[:, :2].add_(own[:, :2]).sigmoid_()
            reset, update, recalled = gate.unbind(1)
            _tanh_(torch.addcmul(own[:, 2], reset, recalled, out=new))
            torch.lerp(new, states[step], update, out=states[step + 1])
        context.save_for_backward(gates, news, states, weight)
        return states[1:].to(given.dtype, copy=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, of_states: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        gates, news, states, weight = context.saved_tensors
        of_gates, of_news = torch.empty_like(gates, dtype=weight.dtype), torch.empty_like(news, dtype=weight.dtype)
        of_state = torch.zeros_like(states[0])
        for step in reversed(range(len(gates))):
            (reset, update, recalled), new = gates[step].unbind(1), news[step]
            kept = of_state.add_(of_states[step]) * update
            replaced = of_state - kept
            of_news[step] = of_new = _times_tanh_slope(replaced, new)
            of_reset, of_update, of_recalled = of_gates[step].unbind(1)
            of_reset.copy_(_sigmoid_slope(reset).mul_(recalled).mul_(of_new))
            of_update.copy_((states[step] - new).mul_(update).mul_(replaced))
            of_recalled.copy_(of_new.mul_(reset))
            of_state = kept.add_(of_gates[step].flatten(1) @ weight)
        rows = of_gates.flatten(2).flatten(0, 1)
        of_weight, of_bias = rows.T @ states[:-1].flatten(0, 1).to(weight.dtype), rows.sum(0)
        of_gates[:, :, 2] = of_news
        return of_gates.flatten(2), of_state, of_weight, of_bias


class LSTMSteps(torch.autograd.Function):
    """i, f, g, o = given + W h, through sigmoids and for g a tanh;  c' = f c + i g;  h' = o tanh(c')."""

    @staticmethod
    def forward(context: Any, given: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        (time, batch, _), width = given.shape, hidden.shape[1]
        gates = given.new_empty(time, batch, 4, width, dtype=wide_type(given.dtype))
        cells, squashed = gates.new_empty(time + 1, batch, width), gates.new_empty(time, batch, width)
        states, transposed = given.new_empty(time + 1, batch, width), weight.T.contiguous()
        states[0], cells[0] = hidden, cell
        for step, (own, gate, shown) in enumerate(zip(given, gates, squashed, strict=True)):
            gate.flatten(1).copy_(torch.addmm(own, states[step], transposed))
            write, keep, new, show = gate.unbind(1)
            new.add_(new)  # tanh(x) = 2 sigmoid(2x) - 1
            gate.sigmoid_()
            cell = torch.mul(keep, cells[step], out=cells[step + 1]).addcmul_(write, new.mul_(2).sub_(1))
            states[step + 1] = show * _tanh_(shown.copy_(cell))
        context.save_for_backward(gates, cells, squashed, states, weight)
        return states[1:].clone(), cells[-1].clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, of_states: Tensor, of_cell: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        gates, cells, squashed, states, weight = context.saved_tensors
        of_gates, of_state = torch.empty_like(gates, dtype=weight.dtype), torch.zeros_like(states[0])
        for step in reversed(range(len(gates))):
            (write, keep, new, show), shown = gates[step].unbind(1), squashed[step]
            of_hidden, slopes = of_state.to(gates.dtype).add_(of_states[step]), _sigmoid_slope(gates[step])
            of_cell = _times_tanh_slope(of_hidden * show, shown).add_(of_cell)
            of_write, of_keep, of_new, of_show = slopes.unbind(1)
            of_write.mul_(new).mul_(of_cell)
            of_keep.mul_(cells[step]).mul_(of_cell)
            of_new.copy_(_times_tanh_slope(of_cell * write, new))
            of_show.mul_(shown).mul_(of_hidden)
            of_state, of_cell = of_gates[step].copy_(slopes).flatten(1) @ weight, of_cell.mul_(keep)
        of_given = of_gates.flatten(2)
        return of_given, of_state, of_cell, of_given.flatten(0, 1).T @ states[:-1].flatten(0, 1)
