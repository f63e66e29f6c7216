"""A conditional random field over k-mers, the head of Oxford Nanopore's basecallers.

The state is the last few bases. At each frame it stays, which scores 0, or it moves on by one base, which scores what
the network gives the longer k-mer. `logits` and `scores` are [batch, frames, 4 * states], with the k-mers in
alphabetical order: move n leaves the state n // 4, and enters the state n % states.

The recursions here serve any device and type. In float32 on the CPU, those of `kernels.crf` take their place.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from samplewise.recipes.basecaller import compiled

_NEVER = -1e4
_TINY = 1e-30


def state_bases(logits: Tensor) -> int:
    return round(math.log(logits.shape[2], 4)) - 1


def bounded(logits: Tensor) -> Tensor:
    """Bonito's range: moves score from -5 to 5, where a stay scores 2."""
    return 5 * logits.tanh() - 2


class Scores(nn.Module):
    """A network with its logits made scores, for export."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, signal: Tensor) -> Tensor:
        return bounded(self.network(signal))


def loss(logits: Tensor, frames: Tensor, bases: Tensor, lengths: Tensor) -> Tensor:
    """Return for each row log Z(all paths) - log Z(the paths that spell its bases), or 0 if it has too few frames.

    The bases before a window are unknown, so its first moves score their mean over all first states. That bounds the
    exact loss from above. Bonito takes the first bases for the first state, which shifts the rest in a short window.
    """
    known = state_bases(logits)
    digits = F.pad((bases - 1).clamp(min=0), (known, 0))
    moves = (digits.unfold(1, known + 1, 1) * 4 ** torch.arange(known, -1, -1, device=bases.device)).sum(2)
    if (losses := compiled.losses("crf", logits, frames, moves, lengths)) is not None:
        return losses
    scores = within(bounded(logits.to(compiled.wide(logits))), frames)
    moves = moves[:, None].expand(-1, scores.shape[1], -1)
    first, ends = [], scores
    for last in range(known, 0, -1):
        ends = ends.unflatten(2, (4, -1)).mean(2)  # by the `last` bases of the k-mer
        first.append(ends.gather(2, moves[..., last - 1 : last]))
    true_scores = torch.cat([*reversed(first), scores.gather(2, moves[..., known:])], 2)
    with torch.no_grad():
        log_all, posteriors, _ = forward_backward(scores)
        log_true, true_posteriors = _along(true_scores, lengths)
    # The gradient of log Z is each move's posterior, so the recursions need no graph.
    linear = (scores * posteriors).sum((1, 2)) - (true_scores * true_posteriors).sum((1, 2))
    return torch.where(lengths <= frames, log_all - log_true - known * math.log(4) + (linear - linear.detach()), 0)


def within(scores: Tensor, frames: Tensor) -> Tensor:
    """Allow no move after each row's own frames."""
    is_padding = torch.arange(scores.shape[1], device=scores.device) >= frames[:, None]
    return scores.masked_fill(is_padding[..., None], _NEVER)


def forward_backward(scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return log Z over all paths, and each frame's posteriors of the moves and of staying in each state."""
    batch, frames, size = scores.shape
    states = size // 4
    # With the batch last, each sum over four bases adds whole rows.
    weights = scores.permute(1, 2, 0).contiguous().exp()
    leaving, entering = weights.view(frames, states, 4, batch), weights.view(frames, 4, states, batch)
    before, after = weights.new_ones(2, frames + 1, states, batch)
    scales = weights.new_empty(frames, batch)
    for frame in range(frames):
        mass = before[frame] + (before[frame, :, None] * leaving[frame]).view(4, states, batch).sum(0)
        scales[frame] = scale = mass.sum(0)
        torch.div(mass, scale, out=before[frame + 1])
    for frame in reversed(range(frames)):
        mass = after[frame + 1] + (after[frame + 1] * entering[frame]).view(states, 4, batch).sum(1)
        torch.div(mass, scales[frame], out=after[frame])
    after = after[1:] / scales[:, None]
    moves = (before[:-1, :, None] * leaving).view_as(entering) * after[:, None]
    return scales.log().sum(0), moves.flatten(1, 2).permute(2, 0, 1), (before[:-1] * after).permute(2, 0, 1)


def _along(scores: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return log Z and the posteriors of the paths that make the first `counts` of [batch, frames, moves] in turn."""
    scores = scores.permute(1, 2, 0).contiguous()
    frames, moves, batch = scores.shape
    before, after = scores.new_full((2, frames + 1, moves + 1, batch), -torch.inf)
    before[:, 0] = 0
    after[:, -1] = torch.where(counts == moves, 0, -torch.inf)
    after[-1].scatter_(0, counts[None], 0)
    for frame in range(frames):
        torch.logaddexp(before[frame, 1:], before[frame, :-1] + scores[frame], out=before[frame + 1, 1:])
    for frame in reversed(range(frames)):
        torch.logaddexp(after[frame + 1, :-1], after[frame + 1, 1:] + scores[frame], out=after[frame, :-1])
    total = after[0, 0].nan_to_num(neginf=0)
    return total, (before[:-1, :-1] + scores + after[1:, 1:] - total).exp().permute(2, 0, 1)


def best_calls(logits: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    """Return [batch, frames] twice: the base that begins at each frame or 0, and the posterior of the path's state.

    The path has the highest product of posteriors, which unlike Viterbi's on the scores allows for other alignments.
    """
    if compiled.serves(logits):
        return compiled.best_calls(logits, frames)
    scores = within(bounded(logits.to(compiled.wide(logits))), frames)
    _, moves, stays = forward_backward(scores)
    batch, count, states = stays.shape
    posteriors = stays + moves.reshape(batch, count, 4, states).sum(2)
    moves, stays = (each.permute(1, 2, 0).clamp(min=_TINY).log() for each in (moves, stays))
    stays = torch.where((torch.arange(count, device=frames.device)[:, None] < frames)[:, None], stays, 0)
    best = scores.new_zeros(states, batch)
    choices = []
    for frame in range(count):
        moved = (best[:, None] + moves[frame].reshape(states, 4, batch)).reshape(4, states, batch)
        best, choice = torch.cat([moved, (best + stays[frame])[None]]).max(0)
        choices.append(choice)
    state, path, visited = best.argmax(0), [], []
    for choice in reversed(choices):
        dropped = choice.gather(0, state[None])[0]  # the base that the move left behind, or 4 for a stay
        visited.append(state)
        path.append(torch.where(dropped < 4, state % 4 + 1, 0))
        state = torch.where(dropped < 4, (dropped * states + state) // 4, state)
    return torch.stack(path[::-1], 1), posteriors.gather(2, torch.stack(visited[::-1], 1)[..., None])[..., 0]
