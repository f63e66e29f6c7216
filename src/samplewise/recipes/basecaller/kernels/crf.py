"""The CRF's loss and its decoder. See `basecaller.crf` for the model, and for the same in PyTorch.

Both work on probabilities that are rescaled at each frame. Scores are bounded, and a few moves lead from any state to
any other, so float32 holds all states. The paths that spell one sequence have no such bound, and take float64.
"""

import math

import numpy as np
from numpy import float32

from samplewise.recipes.basecaller.kernels.compiling import kernel
from samplewise.recipes.basecaller.kernels.scaling import LEAST_OVERLAP, overlap, rescale

_ONE = float32(1)
_TAYLOR = tuple(float32(1 / math.factorial(power)) for power in reversed(range(8)))
_SATURATED = float32(9)
_UNLIKELY = float32(1e-18)
"""The product of two such numbers is still a normal float32."""


@kernel
def losses(
    logits: np.ndarray,
    frames: np.ndarray,
    moves: np.ndarray,
    lengths: np.ndarray,
    gradient: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill in each row's loss and its gradient by the logits. The loss is NaN where float64 is too narrow."""
    _, most, size = logits.shape
    states = size // 4
    known = round(math.log2(states) / 2)
    weights, after = np.empty((most, size), float32), np.empty((most + 1, states), float32)
    scales, before = np.empty(most, float32), np.empty((2, states), float32)
    posteriors = np.empty(size, float32)
    for row in range(len(logits)):
        count, true_moves = frames[row], moves[row, : lengths[row]]
        if len(true_moves) > count:
            gradient[row], out[row] = 0, 0
            continue
        gradient[row, count:] = 0
        tanhs = gradient[row]  # each frame's are overwritten after their last use
        _weigh(logits[row, :count], tanhs, weights)
        log_all = _backward(weights[:count], after, scales)
        log_true, true_posteriors = _along(_true_weights(tanhs[:count], weights, true_moves, known))
        out[row] = log_all - log_true - math.log(states)
        before[0] = 1
        for frame in range(count):
            _forward(
                before[frame % 2], weights[frame], scales[frame], after[frame + 1], before[1 - frame % 2], posteriors
            )
            _subtract(true_posteriors[frame], true_moves, known, posteriors)
            slopes = tanhs[frame]
            for move in range(size):
                slopes[move] = posteriors[move] * float32(5) * (_ONE - slopes[move] * slopes[move])


@kernel
def best_calls(logits: np.ndarray, frames: np.ndarray, paths: np.ndarray, sureness: np.ndarray) -> None:
    """Fill in the path with the highest product of posteriors, and the posterior of its state at each frame."""
    _, most, size = logits.shape
    states = size // 4
    weights, scales = np.empty((most, size), float32), np.empty(most, float32)
    before, after = np.empty((most + 1, states), float32), np.empty((most + 1, states), float32)
    best, moved = np.empty((2, states), float32), np.empty(size, float32)
    choices, posteriors = np.empty((most, states), np.uint8), np.empty(size, float32)
    for row in range(len(logits)):
        count = frames[row]
        for frame in range(count):
            _weigh(logits[row, frame : frame + 1], moved.reshape(1, size), weights[frame : frame + 1])
        _backward(weights[:count], after, scales)
        before[0], best[0] = 1, 1
        for frame in range(count):
            _forward(before[frame], weights[frame], scales[frame], after[frame + 1], before[frame + 1], posteriors)
            _repeat(best[frame % 2], moved)
            _choose(
                best[frame % 2],
                moved,
                posteriors,
                before[frame],
                after[frame + 1],
                scales[frame],
                best[1 - frame % 2],
                choices[frame],
            )
        state = best[count % 2].argmax()
        for frame in range(count - 1, -1, -1):
            sureness[row, frame] = before[frame + 1, state] * after[frame + 1, state]
            dropped = choices[frame, state]
            if dropped < 4:
                paths[row, frame] = state % 4 + 1
                state = (dropped * states + state) // 4


@kernel
def _exp(x: float32) -> float32:
    """Return exp(x / 32)^32, within 3e-6 for |x| < 8. Unlike the C library's, it compiles to vector instructions."""
    x, result = x * float32(1 / 32), float32(0)
    for coefficient in _TAYLOR:
        result = result * x + coefficient
    for _ in range(5):
        result *= result
    return result


@kernel
def _weigh(logits: np.ndarray, tanhs: np.ndarray, weights: np.ndarray) -> None:
    """Fill in tanh(logits), and exp(5 tanh(logits) - 2)."""
    for frame in range(len(logits)):
        for move in range(logits.shape[1]):
            logit = logits[frame, move]
            logit = _SATURATED if logit > _SATURATED else -_SATURATED if logit < -_SATURATED else logit
            tanhs[frame, move] = _ONE - float32(2) / (_ONE + _exp(logit + logit))
        for move in range(logits.shape[1]):
            weights[frame, move] = _exp(float32(5) * tanhs[frame, move] - float32(2))


@kernel
def _backward(weights: np.ndarray, after: np.ndarray, scales: np.ndarray) -> float:
    """Fill in the weight of all paths from each state on, and the factor that made it sum to 1. Return log Z."""
    frames, size = weights.shape
    states, log_all = size // 4, 0.0
    onward = np.empty(size, float32)
    after[frames] = 1
    for frame in range(frames - 1, -1, -1):
        for state in range(states):
            for dropped in range(4):
                move = np.uint64(dropped * states + state)
                onward[move] = weights[frame, move] * after[frame + 1, state]
        total = float32(0)
        for state in range(states):
            mass = after[frame + 1, state]
            for base in range(4):
                mass += onward[np.uint64(4 * state + base)]
            after[frame, state] = mass
            total += mass
        scales[frame] = scale = _ONE / total
        for state in range(states):
            after[frame, state] *= scale
        log_all += math.log(total)
    return log_all


@kernel
def _repeat(by_state: np.ndarray, by_move: np.ndarray) -> None:
    """Give each move the value of the state that it leaves."""
    for state in range(len(by_state)):
        value = by_state[state]
        for base in range(4):
            by_move[np.uint64(4 * state + base)] = value


@kernel
def _forward(
    before: np.ndarray,
    weights: np.ndarray,
    scale: float32,
    after: np.ndarray,
    reached: np.ndarray,
    posteriors: np.ndarray,
) -> None:
    """Go on by one frame: fill in the weight of the paths that have `reached` each state, and the moves' posteriors."""
    states = len(before)
    _repeat(before, posteriors)
    for state in range(states):
        reached[state] = before[state] * scale
    for dropped in range(4):
        for state in range(states):
            move = np.uint64(dropped * states + state)
            mass = posteriors[move] * weights[move] * scale
            reached[state] += mass
            posteriors[move] = mass * after[state]


@kernel
def _choose(
    best: np.ndarray,
    moved: np.ndarray,
    posteriors: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    scale: float32,
    reached: np.ndarray,
    choices: np.ndarray,
) -> None:
    """Do a step of Viterbi's search on posteriors. A choice is the base that the move leaves behind, or 4 to stay."""
    states, total = len(best), float32(0)
    for state in range(states):
        highest, choice = best[state] * max(before[state] * after[state] * scale, _UNLIKELY), 4
        for dropped in range(4):
            move = np.uint64(dropped * states + state)
            product = moved[move] * max(posteriors[move], _UNLIKELY)
            if product > highest:
                highest, choice = product, dropped
        reached[state], choices[state] = highest, choice
        total += highest
    for state in range(states):
        reached[state] = max(reached[state] * (_ONE / total), _UNLIKELY)


@kernel
def _true_weights(tanhs: np.ndarray, weights: np.ndarray, moves: np.ndarray, known: int) -> np.ndarray:
    """Each of the first `known` moves has the mean score of the k-mers that end in its bases."""
    frames, size = tanhs.shape
    chosen, sums = np.empty((frames, len(moves))), np.empty(size // 4, float32)
    for frame in range(frames):
        for place in range(known, len(moves)):
            chosen[frame, place] = weights[frame, moves[place]]
        for ending in range(size // 4):
            total = float32(0)
            for dropped in range(4):
                total += tanhs[frame, np.uint64(dropped * (size // 4) + ending)]
            sums[ending] = total
        for place in range(min(known, len(moves))):
            period, total = 4 << 2 * place, float32(0)
            for each in range(size // 4 // period):
                total += sums[np.uint64(moves[place] + each * period)]
            chosen[frame, place] = math.exp(5 * total * period / size - 2)
    return chosen


@kernel
def _subtract(true_posteriors: np.ndarray, moves: np.ndarray, known: int, posteriors: np.ndarray) -> None:
    """Take the gradient of the true paths' log Z from that of all paths."""
    size = len(posteriors)
    for place in range(min(known, len(moves))):
        period = 4 << 2 * place
        share = float32(true_posteriors[place] * period / size)
        if share > _UNLIKELY:
            for each in range(size // period):
                posteriors[np.uint64(moves[place] + each * period)] -= share
    for place in range(known, len(moves)):
        posteriors[moves[place]] -= true_posteriors[place]


@kernel
def _along(weights: np.ndarray) -> tuple[float, np.ndarray]:
    """Return log Z and the posteriors of the paths that make each of [frames, moves] in turn."""
    frames, moves = weights.shape
    before, after = np.zeros((frames + 1, moves + 1)), np.zeros((frames + 1, moves + 1))
    before[0, 0] = after[frames, moves] = 1
    for frame in range(frames - 1, -1, -1):
        after[frame, moves] = after[frame + 1, moves]
        for move in range(moves):
            after[frame, move] = after[frame + 1, move] + weights[frame, move] * after[frame + 1, move + 1]
        rescale(after[frame])
    log_true = 0.0
    for frame in range(frames):
        before[frame + 1, 0] = before[frame, 0]
        for move in range(moves):
            weights[frame, move] *= before[frame, move]
            before[frame + 1, move + 1] = before[frame, move + 1] + weights[frame, move]
        total = overlap(before[frame + 1], after[frame + 1])
        if not total > LEAST_OVERLAP:
            return math.nan, weights
        for move in range(moves):
            weights[frame, move] *= after[frame + 1, move + 1] * (1 / total)
        log_true += math.log(rescale(before[frame + 1]))
    return log_true + math.log(before[frames, moves]), weights
