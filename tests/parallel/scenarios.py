"""Runs that must not depend on the number of workers. Each returns all that can be compared."""

import math
import warnings

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import samplewise as sw
from tests import problems
from tests.problems import PAD, mlp, regression, sgd, squared_error

VALIDATION = sw.Batches(regression(101, seed=1), 16)


def outcome(trainer, data, validation=VALIDATION, until="2 epochs"):
    rates = []
    record = sw.Every(
        "1 step", lambda trainer: rates.append([each.last_update.get("lr", 0.0) for each in trainer.learners])
    )
    metrics = trainer.fit(data, until=until, validation=validation, callbacks=[record])
    return {"weights": trainer.model.state_dict(), "metrics": metrics, "rates": rates, "clock": tuple(trainer.clock)}


def dropout_and_batch_norm(micro_size=4):
    model = mlp(noisy=True)
    rate = sw.per_sample(sw.cosine(0.01, over="2 epochs", warmup="20 samples"))
    trainer = sw.Trainer(
        model, squared_error, sw.Learner(torch.optim.SGD(model.parameters()), lr=rate), average="3 steps"
    )
    return outcome(trainer, sw.Batches(problems.Augmented(), 14, micro_size)) | {
        "predicted": trainer.predict(VALIDATION)
    }


def fewer_micro_batches_than_workers():
    return dropout_and_batch_norm(micro_size=14)


def tagging(objective, sparse=False, micro_size=4):
    model = problems.Tagger(sparse)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    examples = problems.sentences(masked=range(4, 8))
    batches = sw.Batches(examples, 12, micro_size, shuffle=False, collate=sw.pad(0, PAD))
    trainer = sw.Trainer(model, objective, sw.Learner(optimizer, clip=sw.GlobalNorm(0.3)))
    return outcome(trainer, batches, sw.Batches(examples, 29, collate=sw.pad(0, PAD)))


def a_worker_with_only_masked_samples():
    return tagging(problems.tagging)


def two_denominators():
    return [
        tagging(problems.two_denominators),
        tagging(problems.declared, micro_size=2),
        tagging(problems.regularised, micro_size=None),
    ]


def scalar_losses():
    def by_torch(model, batch):
        return F.cross_entropy(
            model(batch[0])[0].flatten(0, 1), batch[1].flatten(), ignore_index=PAD, label_smoothing=0.1
        )

    def by_hand(model, batch):
        squares, real = model(batch[0])[0].square().sum(-1), batch[1] != PAD
        penalty = sum(each.square().sum() for each in model.parameters())
        return 0.5 * by_torch(model, batch) + (squares * real).sum() / real.sum() + 1e-3 * penalty

    return [tagging(by_torch, micro_size=None), tagging(by_hand), tagging(by_hand, micro_size=None)]


def batch_norm_in_whole_batches():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), mlp()).double()
    with warnings.catch_warnings(action="ignore"):
        return outcome(sw.Trainer(model, squared_error, sgd(model)), sw.Batches(regression(), 14))


def sparse_gradients_with_clipping():
    return tagging(problems.tagging, sparse=True)


def a_branch_on_one_worker():
    model = nn.ModuleDict({"main": mlp(), "rare": mlp()})

    def objective(model, batch):
        return squared_error(model["rare" if 5 in batch[2] else "main"], batch[:2])

    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
    return outcome(sw.Trainer(model, objective, optimizer), sw.Batches((*regression(), torch.arange(37)), 12, 4), None)


def a_nan_on_one_worker():
    model, (inputs, targets) = mlp(noisy=True), regression()
    inputs[5] = math.nan
    with warnings.catch_warnings(action="ignore", category=sw.SamplewiseWarning):
        return outcome(
            sw.Trainer(model, squared_error, sgd(model)), sw.Batches((inputs, targets), 12, 4, shuffle=False)
        )


def terms_that_change_between_steps():
    def objective(model, batch, clock):
        loss = sw.mean(squared_error(model, batch))
        return {"loss": loss + sw.mean(model(batch[0]), mask=batch[1] > 0), "more": 1.0} if clock.steps % 3 else loss

    model = mlp(noisy=True)
    return outcome(sw.Trainer(model, objective, sgd(model)), sw.Batches(regression(), 8, 4))


def phases():
    model, phases = problems.adversaries()
    return outcome(sw.Trainer(model, phases=phases), sw.Batches(regression(), 12, 4))


def an_optimizer_switch_with_gradient_noise():
    model = mlp(noisy=True)
    first = sw.Learner(torch.optim.Adadelta(model.parameters()), until="1 epoch")
    noisy = sgd(model, start="1 epoch", clip=lambda gradients: [g + 0.1 * torch.randn_like(g) for g in gradients])
    size = sw.piecewise(8, {"3 steps": 12})
    return outcome(sw.Trainer(model, squared_error, [first, noisy]), sw.Batches(regression(), size, 4))


def streams():
    model, data = problems.Recurrent(dropout=0.2), sw.Streams(problems.token_stream(), 6, 5, 2, ignore=PAD)
    return outcome(sw.Trainer(model, problems.next_token, sgd(model)), data, data)


def an_own_loop():
    model = mlp(noisy=True)
    trainer, losses = sw.Trainer(model, squared_error, sgd(model)), []
    for clock in trainer.rounds(until="4 steps"):
        micro_batches = [regression(4, seed=clock.steps * 9 + index) for index in range(1 + clock.steps)]
        losses.append(trainer.step(*micro_batches[trainer.workers.rank :: trainer.workers.count])["loss"])
    return losses, model.state_dict()


def a_data_loader_is_evaluated_once():
    return sw.Trainer(mlp(), squared_error).evaluate(DataLoader(TensorDataset(*regression(101)), 8, shuffle=True))


def a_list_of_batches_is_predicted_once():
    return sw.Trainer(mlp()).predict([regression(4, seed) for seed in range(5)])


def one_worker_asks_to_stop():
    model = mlp()
    trainer = sw.Trainer(model, squared_error, sgd(model))
    stop = sw.Every("5 steps", lambda trainer: trainer.workers.is_leader and trainer.stop())
    trainer.fit(sw.Batches(regression(), 12, 4), until="9 epochs", callbacks=[stop])
    return trainer.clock.steps, model.state_dict()


def a_model_of_several_buckets():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 2100), nn.Linear(2100, 2100), nn.Linear(2100, 1), nn.Flatten(0)).double()
    sw.Trainer(model, squared_error, sgd(model, 1e-4)).fit(sw.Batches(regression(6), 6, 2), until="2 steps")
    return [parameter.detach().flatten()[::997].clone() for parameter in model.parameters()]


def derived_metrics_on_idle_workers():
    def objective(model, batch):
        errors = squared_error(model, batch)
        return {"loss": errors, "root": sw.derived(lambda mean: mean**0.5, errors)}

    model = mlp()
    return sw.Trainer(model, objective, sgd(model)).fit(sw.Batches(regression(), 12, 64), until="3 steps")


def a_coupled_loss_with_a_short_last_batch():
    model, batches = problems.Towers(noisy=True), sw.Batches(problems.pairs(), 10, 3)
    trainer = sw.Trainer(model, sw.whole_batch(problems.encode_pairs, problems.contrastive), sgd(model))
    return outcome(trainer, batches, batches)


def collected_metrics():
    def objective(model, batch):
        errors = squared_error(model, batch)
        return {"loss": errors, "trend": sw.collected(lambda rows: rows @ torch.arange(len(rows)).double(), errors)}

    model, sets = mlp(), {"many": VALIDATION, "one": sw.Batches(regression(5), 8)}
    return outcome(sw.Trainer(model, objective, sgd(model)), sw.Batches(regression(), 12, 4), sets)


def buffers_that_appear_and_take_their_shape_in_the_first_pass():
    def objective(model, batch):
        if model.training:
            model.range = torch.maximum(model.range.expand(4), batch[0].amax(0))
            if not hasattr(model, "table"):
                model.register_buffer("table", torch.ones(3).double())
        return squared_error(model, batch)

    model = mlp()
    model.register_buffer("range", torch.tensor([-math.inf]).double())
    return outcome(sw.Trainer(model, objective, sgd(model)), sw.Batches(regression(), 8, 4))


def batch_norm_with_no_micro_size():
    with warnings.catch_warnings(record=True, action="always") as caught:
        sw.Trainer(model := mlp(noisy=True), squared_error, sgd(model)).fit(
            sw.Batches(regression(), 12), until="2 steps"
        )
    return [str(each.message) for each in caught]


SAME_ON_ANY_NUMBER = [
    buffers_that_appear_and_take_their_shape_in_the_first_pass,
    a_coupled_loss_with_a_short_last_batch,
    collected_metrics,
    derived_metrics_on_idle_workers,
    dropout_and_batch_norm,
    fewer_micro_batches_than_workers,
    a_worker_with_only_masked_samples,
    two_denominators,
    scalar_losses,
    batch_norm_in_whole_batches,
    sparse_gradients_with_clipping,
    a_branch_on_one_worker,
    a_nan_on_one_worker,
    terms_that_change_between_steps,
    phases,
    an_optimizer_switch_with_gradient_noise,
    streams,
    an_own_loop,
    a_data_loader_is_evaluated_once,
    a_list_of_batches_is_predicted_once,
    one_worker_asks_to_stop,
    a_model_of_several_buckets,
]


def uneven_iterables():
    clocks = []
    for lengths in ([12, 10, 0], [0, 10, 12]):
        model = mlp(noisy=True)
        trainer = sw.Trainer(model, squared_error, sgd(model))
        batches = [regression(4, seed) for seed in range(lengths[trainer.workers.rank])]
        if trainer.workers.count > 1:
            trainer.fit(batches, until="2 epochs", validation=batches)
        clocks.append(tuple(trainer.clock))
    return clocks


BLOCKS = {
    "local SGD": {"block_momentum": 0.0},
    "classical": {"nesterov": False, "block_rate": 0.8, "reset_momentum": True},
    "DiLoCo": {"block_momentum": 0.9, "block_rate": 0.7},
}


def block_batch(step, rank):
    return regression(4 + rank, seed=10 * step + rank)


def block_momentum():
    results = {}
    for name, options in BLOCKS.items():
        model = mlp()
        trainer = sw.Trainer(model, squared_error, sgd(model, sync=sw.BlockMomentum("3 steps", **options)))
        traffic = []
        for step in range(6):
            before = trainer.workers.bytes_sent
            trainer.step(block_batch(step, trainer.workers.rank))
            traffic.append(trainer.workers.bytes_sent - before)
        results[name] = {"weights": model.state_dict(), "traffic": traffic}
    return results


def block_momentum_in_fit():
    def run(sync, mixed=False, **options):
        model = mlp(noisy=True)
        learners = [sgd(model[:2], sync=sync), sgd(model[2:])] if mixed else sgd(model, sync=sync)
        return outcome(sw.Trainer(model, squared_error, learners), sw.Batches(regression(), 12, 4), **options)

    return {
        "mixed": run(sw.BlockMomentum(50), mixed=True),
        "validated": run(sw.BlockMomentum(50)),
        "not validated": run(sw.BlockMomentum(50), validation=None),
        "warm": run(sw.BlockMomentum(50, warm_start="2 epochs")),
        "all-reduce": run(sw.AllReduce()),
    }


def run_all():
    sw.setup(0, device="cpu")
    scenarios = [
        *SAME_ON_ANY_NUMBER,
        uneven_iterables,
        batch_norm_with_no_micro_size,
        block_momentum,
        block_momentum_in_fit,
    ]
    return {scenario.__name__: scenario() for scenario in scenarios}
