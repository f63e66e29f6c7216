import json
import math
import random

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset

import samplewise as sw
from tests import problems
from tests.problems import mlp, regression, sgd, squared_error
from tests.support import assert_same, assert_same_bits, logged, weights_of


def trainer_of(objective=squared_error, noisy=False, **options):
    model = mlp(noisy=noisy)
    return sw.Trainer(model, objective, sgd(model), **options)


def scripted(*losses):
    """An objective whose validation loss follows a script, one value per epoch."""

    def objective(model, batch, clock):
        return squared_error(model, batch) if model.training else losses[math.ceil(clock.epochs) - 1]

    return objective


BATCHES = sw.Batches(regression(40), 10)


@pytest.mark.parametrize(
    ("until", "steps"),
    [
        ("3 steps", 3),
        ("25 examples", 3),
        ("1.5 epochs", 6),
        ("0.08k samples", 8),
        ("9 steps or 1 epoch", 4),
        ("0 s", 0),
    ],
)
def test_until(until, steps):
    trainer = trainer_of()
    trainer.fit(BATCHES, until=until)
    assert trainer.clock.steps == steps


def test_wall_time_stops_with_a_validation_and_a_checkpoint(tmp_path):
    trainer = trainer_of(run_dir=tmp_path)
    trainer.fit(BATCHES, until="0.2 s", validation=BATCHES, validate_every="1M steps")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["status"] == "out of time"
    assert summary["metrics"] == trainer.evaluate(BATCHES)
    again = trainer_of(run_dir=tmp_path)
    again.fit(BATCHES, until="0.2 s")
    assert again.clock == trainer.clock


def test_nothing_is_written_without_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer_of().fit(BATCHES, until="1 epoch", validation=BATCHES)
    assert not list(tmp_path.iterdir())


def test_the_run_folder(tmp_path, capsys):
    model = mlp()
    trainer = sw.Trainer(model, squared_error, sgd(model, clip=sw.GlobalNorm(0.01)), run_dir=tmp_path)
    picture = sw.Every("1 epoch", lambda trainer: trainer.log.image("noise", torch.rand(5, 7)))
    words = sw.Every("1 epoch", lambda trainer: trainer.log.text("words", "[b]hello"))
    trainer.fit(
        BATCHES,
        until="2 epochs",
        validation=BATCHES,
        report_every="2 steps",
        callbacks=[sw.Histograms("1 epoch"), picture, words],
    )

    lines = logged(tmp_path)
    assert [(line["split"], line["clock"]["steps"]) for line in lines[:3]] == [
        ("train", 2),
        ("train", 4),
        ("validation", 4),
    ]
    assert set(lines[0]["metrics"]) == {"loss", "lr", "gradient_norm", "clipped_gradient_norm"}
    assert lines[0]["metrics"]["clipped_gradient_norm"] == pytest.approx(0.01, rel=1e-4)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("timing/samples_per_second")] == [2, 4, 6, 8]
    assert events.Scalars("validation/loss")[-1].value == pytest.approx(lines[-1]["metrics"]["loss"])
    assert {"weights/0.weight", "gradients/0.weight"} <= set(events.Tags()["histograms"])
    assert events.Images("noise")[0].width == 7
    assert_same_bits(weights_of(tmp_path), model.state_dict())
    out, err = capsys.readouterr()
    assert not out
    assert all(words in err for words in ("49 parameters", "[b]hello", "compute"))


def test_early_stopping_and_the_best_checkpoint(tmp_path):
    def run():
        trainer = trainer_of(scripted(3, 1, 2, 2, 0), run_dir=tmp_path, keep=1)
        trainer.fit(BATCHES, until="5 epochs", validation=BATCHES, callbacks=[sw.EarlyStopping(2)])
        return trainer

    assert run().clock.epochs == run().clock.epochs == 4
    reference, best = trainer_of(), mlp()
    reference.fit(BATCHES, until="2 epochs")
    sw.load_weights(best, tmp_path)
    assert_same_bits(best.state_dict(), reference.model.state_dict())
    assert json.loads((tmp_path / "summary.json").read_text())["status"] == "stopped early"


def test_plateau_scales_the_rate(tmp_path):
    trainer = trainer_of(scripted(3, 4, 2, 2, 2), run_dir=tmp_path)
    trainer.fit(BATCHES, until="5 epochs", validation=BATCHES, callbacks=[sw.Plateau(0.5)])
    assert [line["metrics"]["lr"] for line in logged(tmp_path)[::2]] == [0.05, 0.05, 0.025, 0.025, 0.0125]


def test_derived_metrics_come_from_exact_sums():
    inputs, targets = regression(101)

    def objective(model, batch):
        loss = squared_error(model, batch)
        return {"loss": loss, "f1": sw.f1(batch[0][:, 0] > 0, batch[1] > 0), "perplexity": sw.perplexity(loss)}

    trainer = trainer_of(objective)
    predicted, actual = inputs[:, 0] > 0, targets > 0
    loss = squared_error(trainer.model, (inputs, targets)).mean().item()
    f1 = 2 * int((predicted & actual).sum()) / int(predicted.sum() + actual.sum())
    assert_same(
        trainer.evaluate(sw.Batches((inputs, targets), 7)), {"loss": loss, "f1": f1, "perplexity": math.exp(loss)}
    )


def test_predict_is_in_input_order_and_in_eval_mode():
    trainer, (inputs, _) = trainer_of(noisy=True), regression()
    predicted = trainer.predict(sw.Batches(inputs, 8, 3))
    assert trainer.model.training
    assert_same(predicted, trainer.model.eval()(inputs).detach())


@pytest.mark.parametrize("poison", ["loss", "gradient"])
def test_a_non_finite_update_is_skipped(poison):
    def objective(model, batch, clock):
        loss = squared_error(model, batch)
        return loss if clock.steps != 1 else loss * math.nan if poison == "loss" else (loss * 0).sqrt()

    trainer, batch = trainer_of(objective, noisy=True), regression(8)
    trainer.step(batch)
    optimizer = trainer.learners[0].optimizer
    before = [
        tensor.clone()
        for tensor in (*trainer.model.state_dict().values(), *(s["momentum_buffer"] for s in optimizer.state.values()))
    ]
    with pytest.warns(sw.SamplewiseWarning, match=f"{poison} is not finite at step 2"):
        trainer.step(batch)
    assert_same_bits(
        [*trainer.model.state_dict().values(), *(s["momentum_buffer"] for s in optimizer.state.values())], before
    )
    assert trainer.clock[:3] == (2, 16, 16)


def test_a_long_run_of_skips_names_the_step_and_the_examples():
    trainer = trainer_of(lambda model, batch: squared_error(model, batch) * math.nan)
    with (
        pytest.warns(sw.SamplewiseWarning),
        pytest.raises(sw.RunError, match=r"step 20, on the data set's examples 30, 31"),
    ):
        trainer.fit(sw.Batches(regression(40), 10, shuffle=False), until="100 steps")


def test_a_batch_with_no_samples_changes_no_weight():
    trainer = trainer_of(lambda model, batch: sw.mean(squared_error(model, batch), mask=batch[1] > 9))
    assert math.isnan(trainer.step(regression(8))["loss"])
    assert_same_bits(trainer.model.state_dict(), mlp().state_dict())
    assert trainer.clock[:3] == (1, 8, 0)


def test_the_callers_generators_are_left_alone():
    def draws(action):
        trainer = trainer_of(noisy=True)
        sw.setup(5, device="cpu")
        action(trainer)
        return torch.rand(1).item(), np.random.rand(), random.random()

    augmented = sw.Batches(problems.Augmented(), 8)
    expected = draws(lambda trainer: None)
    assert draws(lambda trainer: trainer.step(regression(8))) == expected
    assert draws(lambda trainer: trainer.evaluate(augmented)) == expected
    assert draws(lambda trainer: trainer.fit(augmented, until="1 epoch")) == expected


def test_step_is_the_update_of_fit():
    fitted, stepped = trainer_of(noisy=True), trainer_of(noisy=True, epoch_size=40)
    fitted.fit(sw.Batches(regression(40), 10, 5), until="1 epoch")
    for inputs, targets in BATCHES.epoch(0):
        stepped.step(*zip(inputs.split(5), targets.split(5), strict=True))
    assert_same_bits(stepped.model.state_dict(), fitted.model.state_dict())
    assert stepped.clock == fitted.clock


def test_a_layer_that_the_user_froze_stays_in_eval_mode():
    trainer = trainer_of(noisy=True)
    trainer.model[1].eval()
    trainer.fit(BATCHES, until="2 epochs", validation=BATCHES)
    assert trainer.model[1].num_batches_tracked == 0


def test_a_data_loader_resumes_in_mid_epoch(tmp_path):
    def run(folder, until):
        trainer = trainer_of(noisy=True, run_dir=tmp_path / folder)
        trainer.fit(DataLoader(TensorDataset(*regression(40)), 10, shuffle=True), until=until)
        return trainer.model.state_dict(), tuple(trainer.clock)

    assert run("stopped", "6 steps")[1] == (6, 60, 60, 1.5)
    assert_same_bits(run("stopped", "3 epochs"), run("whole", "3 epochs"))


def test_a_generator_that_runs_out_ends_the_run():
    trainer = trainer_of()
    with pytest.warns(sw.SamplewiseWarning, match="ran out at step 4"):
        trainer.fit((batch for batch in BATCHES), until="2 epochs")
    assert trainer.clock == (4, 40, 40, 1.0)


def test_a_script_of_two_fits_resumes_in_the_second(tmp_path):
    def run(folder, until):
        trainer = trainer_of(run_dir=tmp_path / folder)
        trainer.fit(BATCHES, until="1 epoch")
        trainer.fit(sw.Batches(regression(25, seed=1), 5), until=until)
        return trainer.model.state_dict()

    run("stopped", "6 steps")
    assert_same_bits(run("stopped", "3 epochs"), run("whole", "3 epochs"))


def test_the_moving_average_is_evaluated_and_saved(tmp_path):
    trainer, history = trainer_of(average="20 samples", run_dir=tmp_path), []
    record = sw.Every("1 step", lambda trainer: history.append(trainer.model[0].weight.detach().clone()))
    trainer.fit(BATCHES, until="5 steps", callbacks=[record])
    shares = [0.5 ** (age / 2) for age in reversed(range(5))]
    assert_same(
        weights_of(tmp_path)["0.weight"], sum(s * w for s, w in zip(shares, history, strict=True)) / sum(shares)
    )
    averaged = mlp()
    averaged.load_state_dict(weights_of(tmp_path))
    assert trainer.evaluate(BATCHES) == sw.Trainer(averaged, squared_error).evaluate(BATCHES)
    assert_same_bits(trainer.model[0].weight, history[-1])


def test_a_second_fit_has_its_own_best_and_patience(tmp_path):
    trainer = trainer_of(scripted(1, 2, 3, 9, 8, 7), run_dir=tmp_path, average="1 step")
    for data in (BATCHES, sw.Batches(regression(20), 10)):
        metrics = trainer.fit(data, until="6 epochs", validation=data, callbacks=[sw.EarlyStopping(2)])
    assert (metrics, trainer.clock.epochs) == ({"loss": 7}, 6)
    trainer.load_best()
    assert_same_bits(trainer.model.state_dict(), weights_of(tmp_path))


def test_a_rerun_skips_the_fit_that_it_has_left_behind(tmp_path):
    def script(folder, fails_at=None):
        trainer = trainer_of(run_dir=tmp_path / folder)
        fail = sw.Every("1 step", lambda trainer: 1 / (trainer.clock.steps != fails_at))
        trainer.fit(BATCHES, until="50 epochs", validation=BATCHES, callbacks=[sw.EarlyStopping(1, min_delta=9)])
        plateau = sw.Plateau(patience=2, min_delta=9)
        trainer.fit(BATCHES, until="9 epochs", validation=BATCHES, checkpoint_every="1 step", callbacks=[plateau, fail])
        return trainer.model.state_dict()

    with pytest.raises(ZeroDivisionError):
        script("stopped", fails_at=19)
    assert_same_bits(script("stopped"), script("whole"))
    assert logged(tmp_path / "stopped") == logged(tmp_path / "whole")


def test_a_save_inside_rounds_includes_the_rounds_validation(tmp_path):
    trainer = trainer_of(run_dir=tmp_path)
    for clock in trainer.rounds(
        until="9 steps",
        validation=lambda: {"loss": trainer.clock.steps},
        validate_every="1 step",
        callbacks=[sw.Plateau()],
    ):
        if clock.steps == 2:
            break
        trainer.step(regression())
        trainer.save()
    assert trainer_of(run_dir=tmp_path).learners[0].scale == 0.5


def test_a_data_loader_goes_on_from_the_same_example_or_not_at_all(tmp_path):
    def run(size, until):
        trainer = trainer_of(run_dir=tmp_path)
        trainer.fit(DataLoader(TensorDataset(*regression(100)), size, shuffle=True), until=until)
        return trainer.clock

    run(10, "4 steps")
    with pytest.raises(sw.UserError, match="finish the epoch as it began"):
        run(30, "1 epoch")
    assert run(20, "1 epoch") == (7, 100, 100, 1.0)


def test_a_sparse_buffer_is_checkpointed(tmp_path):
    for graph in (torch.eye(3), torch.zeros(3, 3)):
        model = mlp()
        model.register_buffer("graph", graph.to_sparse())
        sw.Trainer(model, squared_error, sgd(model), run_dir=tmp_path).fit(BATCHES, until="2 steps")
        assert torch.equal(model.graph.to_dense(), torch.eye(3))


def test_a_foreign_log_is_not_replaced(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(sw.UserError, match="belongs to no run"):
        trainer_of(run_dir=tmp_path)


def test_a_run_that_cannot_learn_says_so():
    with pytest.raises(sw.UserError, match="no learner's parameter got a gradient"):
        trainer_of(lambda model, batch: squared_error(model, batch).detach()).step(regression())
    model = mlp()
    learner = sw.Learner(torch.optim.SGD(model.parameters()), lr=sw.cosine(0.1, over="1 epoch"))
    with pytest.raises(sw.UserError, match="pass epoch_size="):
        sw.Trainer(model, squared_error, learner).step(regression())
    with pytest.warns(sw.SamplewiseWarning, match="the learning rate is 0 at step 4"):
        sw.Trainer(model, squared_error, learner).fit(BATCHES, until="2 epochs")


def uneven(model, batch):
    return {"loss": squared_error(model, batch)} | ({"extra": 1.0} if len(batch[0]) == 6 else {})


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: trainer_of(lambda model, batch: batch[0]).step(regression()), r"shape \[37, 4\].*sw.mean"),
        (lambda: trainer_of(lambda model, batch: {"cost": 1.0}).step(regression()), "add the key 'loss'"),
        (lambda: trainer_of(lambda model, batch: None).step(regression()), "is a NoneType"),
        (lambda: trainer_of(uneven).step(regression(6), regression(4)), "same terms in the same order"),
        (lambda: trainer_of().fit(regression(), until="1 epoch"), "sw.Batches"),
        (lambda: trainer_of().fit([], until="1 epoch"), "empty"),
        (lambda: trainer_of().fit(BATCHES, until=10), "has no unit"),
        (lambda: trainer_of().fit(BATCHES, until="1 epoch", validate_every="5 min"), "wall time"),
        (lambda: trainer_of().fit(BATCHES, until="1 epoch", callbacks=[sw.EarlyStopping()]), "pass validation="),
        (lambda: trainer_of().fit(BATCHES, until="1 epoch", validation=BATCHES, best="min los"), "did you mean 'loss'"),
        (lambda: trainer_of().fit(BATCHES, until="1 epoch", validation=BATCHES, best="spread"), "'max spread'"),
        (lambda: trainer_of(precision="fp8"), "precision"),
        (lambda: trainer_of().save(), "run_dir"),
        (lambda: sw.Trainer(mlp(), squared_error, run_dir="absent"), "holds no checkpoint"),
        (lambda: sw.mean(torch.ones(3, 3, 3), mask=torch.ones(3, 3) > 0), "same dimensions"),
    ],
)
def test_mistakes_name_their_cure(action, message):
    with pytest.raises(sw.UserError, match=message):
        action()
