import pytest
import torch

from samplewise.compat import slim
from tests.compat import page
from tests.compat.replay import flat
from tests.support import assert_same

# So that, in 30 steps, the clips bind and the slow schedules move.
CHANGES = [("Norm(5.0)", "Norm(0.2)"), ("5000 steps", "7 steps"), ("1000 steps", "10 steps")]


def by_epoch(rate):
    return lambda clock: rate(int(clock.epochs))


def momentum(rate):
    return {"optimizer": slim.MomentumOptimizer(by_epoch(rate), 0.9)}


def clip_each(pairs):
    return [(slim.clip_by_norm(gradient, 0.2), variable) for gradient, variable in pairs]


CLIP = {"clip_gradients": 0.2}
IN_SLIMS_WORDS = [
    momentum(lambda epoch: 0.01),
    {"optimizer": "Adam", "learning_rate": 0.001, "variables": ["2.weight", "2.bias"]},
    {"optimizer": slim.AdagradOptimizer(by_epoch(lambda epoch: 0.1 / (0.05 * epoch + 1)))} | CLIP,
    {"optimizer": "Adam", "learning_rate": by_epoch(lambda epoch: 0.001 * 0.9**epoch)} | CLIP,
    momentum(lambda epoch: 0.015 / (1 + 0.05 * epoch)) | CLIP,
    {"optimizer": slim.AdadeltaOptimizer(1.0, epsilon=1e-6), "clip_gradients": clip_each},
    {"optimizer": slim.AdamOptimizer(lambda clock: 0.001 * 0.75 ** (clock.steps // 7), beta1=0.9, beta2=0.9)} | CLIP,
    momentum(lambda epoch: 0.01 if epoch <= 10 else 0.001) | CLIP,
    momentum(lambda epoch: 0.01 if epoch < 15 * 0.8 else 0.001),
    {"optimizer": "Adam", "learning_rate": lambda clock: slim.exponential_decay(0.001, clock.steps, 10, 0.5)},
    momentum(lambda epoch: 0.01 * 0.95**epoch) | CLIP,
    {"optimizer": slim.AdadeltaOptimizer(by_epoch(lambda epoch: float(epoch < 10)))},
]


def test_the_examples_run_as_they_stand():
    assert torch.isfinite(flat(page.run(*page.EXAMPLES)["model"])).all()


@pytest.mark.parametrize("number", range(1, 13))
@pytest.mark.filterwarnings("ignore:the learning rate is 0")
def test_a_native_set_up_trains_as_slims_does(number):
    example = page.set_ups()[number - 1]
    with page.in_float64():
        names = page.run()
        model, objective, data = names["model"], names["objective"], names["data"]
        start = flat(model)
        slim.optimize_loss(model, objective, **IN_SLIMS_WORDS[number - 1]).fit(data, until="15 epochs")
        if number == 12:  # a second run, which rests through the epochs of the first
            rate = by_epoch(lambda epoch: 0.01 * (epoch >= 10))
            slim.optimize_loss(model, objective, rate, "SGD").fit(data, until="15 epochs")
    # What is left is the place of Adam's `eps`, and the 1e-6 in PyTorch's clipping.
    distance = (page.weights_after(example, CHANGES) - flat(model)).norm()
    assert distance < 1e-3 * (flat(model) - start).norm()


def test_the_mixed_trainer_is_the_same_in_both_forms():
    assert_same(*page.mixed_trainers())
