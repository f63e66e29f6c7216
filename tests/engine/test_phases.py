import pytest
import torch
from torch import nn

import samplewise as sw
from tests import problems
from tests.problems import mlp, regression, sgd, squared_error
from tests.support import assert_same

BATCHES = sw.Batches(regression(40), 10, 3)


def plain_step(optimizers, loss):
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.mean().backward()
    for optimizer in optimizers:
        optimizer.step()


def test_several_learners_share_one_backward_pass():
    def optimizers(model):
        return [torch.optim.Adam(model[0].parameters()), torch.optim.SGD(model[2].parameters(), lr=0.1)]

    model, reference = mlp(), mlp()
    sw.Trainer(model, squared_error, optimizers(model)).fit(BATCHES, until="1 epoch")
    stock = optimizers(reference)
    for batch in BATCHES.epoch(0):
        plain_step(stock, squared_error(reference, batch))
    assert_same(model.state_dict(), reference.state_dict())


def test_phases_repeat_take_turns_and_share_learners():
    def size(model, batch):
        return model(batch[0]).abs()

    model, reference = mlp(), mlp()
    whole, head = sgd(model), sgd(model[2])
    phases = [
        sw.Phase("fit", squared_error, whole, repeat=2),
        sw.Phase("head", size, head),
        sw.Phase("shrink", size, whole, when=lambda clock: clock.steps % 2 == 0),
    ]
    trainer = sw.Trainer(model, phases=phases)
    assert set(trainer.fit(BATCHES, until="1 epoch")) == {"fit/loss", "head/loss", "shrink/loss"}
    assert trainer.clock == (4, 40, 40, 1.0)

    whole, head = sgd(reference).optimizer, sgd(reference[2]).optimizer
    for step, batch in enumerate(BATCHES.epoch(0)):
        for optimizer, loss in [(whole, squared_error)] * 2 + [(head, size)] + [(whole, size)] * (step % 2 == 0):
            plain_step([optimizer], loss(reference, batch))
    assert_same(model.state_dict(), reference.state_dict())


def test_a_phase_by_name_touches_only_its_own_parameters():
    model, phases = problems.adversaries()
    trainer, critic = sw.Trainer(model, phases=phases), model["critic"][0].weight.clone()
    assert list(trainer.step(regression(8), phase="generator")) == ["generator/loss"]
    assert torch.equal(model["critic"][0].weight, critic)
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model["critic"].parameters())
    with pytest.raises(sw.UserError, match="did you mean 'critic'"):
        trainer.step(regression(8), phase="critc")


def test_one_optimizer_hands_over_to_another():
    model, reference = mlp(), mlp()
    first = sw.Learner(torch.optim.Adadelta(model.parameters()), until="1 epoch")
    sw.Trainer(model, squared_error, [first, sgd(model, start="1 epoch")]).fit(BATCHES, until="2 epochs")
    for epoch, optimizer in enumerate([torch.optim.Adadelta(reference.parameters()), sgd(reference).optimizer]):
        for batch in BATCHES.epoch(epoch):
            plain_step([optimizer], squared_error(reference, batch))
    assert_same(model.state_dict(), reference.state_dict())


def test_a_parameter_in_two_active_learners_is_an_error():
    model = mlp()
    with pytest.raises(sw.UserError, match=r"2\.weight would be updated twice"):
        sw.Trainer(model, squared_error, [sgd(model), sgd(model[2])])
    trainer = sw.Trainer(model, squared_error, [sgd(model, until="1 epoch"), sgd(model, start="2 steps")])
    with pytest.raises(sw.UserError, match="updated twice"):
        trainer.fit(BATCHES, until="1 epoch")


def test_a_trainable_parameter_in_no_learner_is_a_warning():
    model = mlp()
    with pytest.warns(sw.SamplewiseWarning, match=r"no learner updates 0\.weight, 0\.bias"):
        sw.Trainer(model, squared_error, sgd(model[2]))


def test_a_parameter_outside_the_model_is_checkpointed(tmp_path):
    def run(folder, until):
        model, gain = mlp(), nn.Parameter(torch.ones((), dtype=torch.float64))
        optimizer = torch.optim.Adam([*model.parameters(), gain])
        trainer = sw.Trainer(
            model, lambda *given: gain * sw.mean(squared_error(*given)), optimizer, run_dir=tmp_path / folder
        )
        trainer.fit(BATCHES, until=until)
        return gain.item()

    assert run("stopped", "2 steps") != 1
    assert run("stopped", "5 steps") == run("whole", "5 steps")
