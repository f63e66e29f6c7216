"""The CUDA path. With SAMPLEWISE_REHEARSAL=1 and no GPU, the CPU stands in, to show that the tests themselves run."""

import copy
import gc
import importlib
import json
import math
import os
import signal
import time
import warnings

import pytest
import torch
from torch import nn

import samplewise as sw
from samplewise.cli.loading import load_recipe
from samplewise.engine.cuda import graphs, update
from samplewise.engine.loop import agenda
from samplewise.integrations import huggingface
from samplewise.objective.totals import Totals
from samplewise.recipes import CATALOG
from tests import problems
from tests.engine import accelerator
from tests.engine import test_accelerator_paths as paths
from tests.learners.test_learner import FUSED, against_stock
from tests.parallel import same_bits, scenarios, test_sharded
from tests.parallel.forks import on_workers
from tests.problems import PAD, mlp, regression, sgd, squared_error
from tests.recipes import tiny
from tests.support import assert_same, assert_same_bits, cli, weights_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_cuda = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
pytestmark = [] if os.environ.get("SAMPLEWISE_REHEARSAL") else needs_cuda


@pytest.fixture(autouse=True)
def _on_the_device(_fresh_process, monkeypatch):
    sw.setup(0, device=DEVICE)
    if DEVICE == "cpu":
        accelerator.imitate(monkeypatch)


@needs_cuda
def test_the_gpu_is_chosen():
    assert sw.setup().type == "cuda"


@pytest.mark.parametrize("objective", [problems.tagging, problems.two_denominators, problems.declared])
@pytest.mark.parametrize("sparse", [False, True])
def test_any_split_gives_the_weights_of_the_cpu(objective, sparse):
    def run(device, micro_size):
        model = problems.Tagger(sparse)
        learner = sw.Learner(torch.optim.Adagrad(model.parameters(), eps=1e-3), clip=sw.GlobalNorm(0.3))
        batches = sw.Batches(problems.sentences(masked=range(8)), 8, micro_size, collate=sw.pad(0, PAD))
        metrics = sw.Trainer(model, objective, learner, device=device).fit(
            batches, until="2 epochs", validation=batches
        )
        return metrics, model.cpu().state_dict()

    for micro_size in (None, 3):
        assert_same(run(DEVICE, micro_size), run("cpu", None))


@pytest.mark.parametrize(("kind", "options"), FUSED)
def test_the_fast_path_is_the_stock_optimizer(kind, options):
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert against_stock(kind, options, torch.float32, DEVICE) or kind is torch.optim.Adagrad


def noisy_run(until, micro_size=None, **options):
    model, (inputs, targets) = mlp(noisy=True).float(), regression(45)
    learner = sw.Learner(
        torch.optim.Adam(model.parameters()), lr=sw.cosine(0.01, over="30 steps"), clip=sw.GlobalNorm(1)
    )

    def objective(model, batch):
        return sw.mean(squared_error(model, batch), mask=batch[1] > -0.5) + sw.mean(batch[1]) * (micro_size is not None)

    trainer = sw.Trainer(model, objective, learner, device=DEVICE, **options)
    return trainer.fit(sw.Batches((inputs.float(), targets.float()), 10, micro_size), until=until), model.state_dict()


def resumed_with_dropout(folder, options):
    if options.get("compile") == "max":  # or the kernels would depend on the shapes that came before
        sw.setup(0, deterministic=True)
    noisy_run("7 steps", run_dir=folder, **options)
    torch.compiler.reset()
    assert_same_bits(noisy_run("30 steps", run_dir=folder, **options)[1], noisy_run("30 steps", **options)[1])


@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16"}, {"precision": "fp16"}, {"compile": "graphs"}, {"compile": "max"}]
)
def test_resume_with_dropout(tmp_path, options):
    if DEVICE == "cpu":
        options.pop("compile", None)  # the stand-in does not reach another process
    on_workers(1, resumed_with_dropout, tmp_path, options)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_graphs_replay_the_same_run(precision, monkeypatch):
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    torch.testing.assert_close(
        noisy_run("30 steps", compile="graphs", precision=precision), noisy_run("30 steps", precision=precision)
    )
    assert len(replays) > 10


@pytest.mark.parametrize("options", [{}, {"micro_size": 4}, {"compile": "graphs"}, {"compile": "max"}])
@needs_cuda
def test_a_step_does_not_wait_for_the_gpu(options, monkeypatch):
    monkeypatch.setattr(agenda, "_REDRAW_SECONDS", 1e9)
    # Torch's debug mode does not report a wait for an event, which is how the totals are read at once.
    read, reads = Totals.read, []
    monkeypatch.setattr(Totals, "read", lambda *given: reads.append(1) or read(*given))

    def syncs(steps):
        reads.clear()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                noisy_run(f"{steps} steps", **options)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return len(reads) + sum("called a synchronizing" in str(warning.message) for warning in caught)

    syncs(30)
    assert syncs(60) == syncs(30)


def test_a_run_moves_between_gpu_and_cpu(tmp_path):
    for steps, device in enumerate([DEVICE, "cpu", DEVICE], 1):
        cli("train", "image", "--run", tmp_path, "--until", f"{steps} epochs", "--device", device)
    assert weights_of(tmp_path)["blocks.1.num_batches_tracked"] == 33
    assert "accuracy" in cli("eval", tmp_path).out


def on_the_gpu():
    sw.setup(0)
    return [scenarios.dropout_and_batch_norm(), scenarios.two_denominators(), scenarios.phases(), scenarios.streams()]


def test_two_workers():
    torch.testing.assert_close(on_workers(2, on_the_gpu)[0], on_the_gpu(), rtol=0, atol=1e-12)


def test_an_objective_that_cannot_be_captured_is_explained_and_leaves_the_gpu_usable():
    before = noisy_run("3 steps")[1]
    model = nn.Linear(4, 1).double()
    trainer = sw.Trainer(
        model, lambda model, x: model(x[x[:, 0] > 0])[:, 0], sgd(model), device=DEVICE, compile="graphs"
    )
    script = sw.Batches(regression()[0], 37)
    with pytest.raises(sw.UserError, match="cannot capture"):
        trainer.fit(script, until="9 steps")
    assert DEVICE == "cpu" or torch.cuda.current_stream() == torch.cuda.default_stream()
    assert_same_bits(noisy_run("3 steps")[1], before)


@needs_cuda
def test_a_failed_capture_leaves_no_memory_behind():
    def reserved_after_a_run():
        model = nn.Linear(1 << 12, 1 << 10)
        trainer = sw.Trainer(model, lambda model, x: model(x)[x[:, 0] > 0][:, 0], sgd(model), compile="max")
        with pytest.warns(sw.SamplewiseWarning, match="without CUDA graphs"):
            trainer.fit(sw.Batches([*torch.randn(512, 1 << 12)], 256), until="20 steps")
        del model, trainer
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    first = reserved_after_a_run()
    assert reserved_after_a_run() <= first


def tiny_data(name, folder):
    """A machine with a GPU may lack a recipe's extras, and the libraries that write its data."""
    try:
        load_recipe(name)
        if extra := {"ppo": "gymnasium", "forecast": "imagecodecs"}.get(name):
            importlib.import_module(extra)
        return tiny.make(name, folder)
    except ModuleNotFoundError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", CATALOG)
def test_every_recipe(name, tmp_path):
    flags, inputs = tiny_data(name, tmp_path / "data")
    run = tmp_path / "run"
    for steps in (6, 12):
        assert f"on {DEVICE}" in cli("train", name, *flags, "--run", run, "--until", f"{steps} steps").err
    assert all(map(math.isfinite, json.loads(cli("eval", run, "--json").out).values()))
    cli("predict", run, *inputs)
    cli("export", run)


def train_with_deterministic_kernels(*arguments):
    cli("train", *arguments, "--deterministic", "--until", "3 steps")


@pytest.mark.parametrize("name", ["basecaller", "transcribe"])
def test_a_ctc_loss_gives_the_same_bits_twice(name, tmp_path):
    flags, _ = tiny_data(name, tmp_path / "data")
    for run in ("first", "second"):
        on_workers(1, train_with_deterministic_kernels, name, *flags, "--run", tmp_path / run)
    assert_same_bits(weights_of(tmp_path / "first"), weights_of(tmp_path / "second"))


def test_a_model_that_has_trained_on_the_gpu_can_be_checked():
    model, batches = mlp(), sw.Batches(regression(), 16)
    learner = sw.Learner(torch.optim.Adam(model.parameters()))
    sw.Trainer(model, squared_error, learner, device=DEVICE).fit(batches, until="3 steps")
    assert sw.check(model, squared_error, batches, learner)


@pytest.mark.parametrize("compile", [False, "max"])
@pytest.mark.parametrize("scenario", paths.SCENARIOS)
def test_skips_and_replays_give_the_run_of_a_step_that_waits(scenario, compile, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # compiled dropout draws other numbers
    said = paths.run(scenario, tmp_path / "late", compile, device=DEVICE)
    monkeypatch.setattr(update, "can_read_late", lambda *_: False)
    assert [line for line in said if "CUDA graphs" not in line] == paths.run(
        scenario, tmp_path / "waits", device=DEVICE
    )
    assert_same(weights_of(tmp_path / "late"), weights_of(tmp_path / "waits"))


@pytest.mark.parametrize("compile", ["graphs", "max"])
@pytest.mark.parametrize("scenario", paths.ASSIGNING)
def test_graphs_follow_or_yield_to_assigned_weights(scenario, compile, tmp_path):
    for each in (False, compile):
        paths.run(scenario, tmp_path / str(each), each, device=DEVICE)
    assert_same(weights_of(tmp_path / compile), weights_of(tmp_path / "False"))


@pytest.mark.parametrize("count", [None, 100_000])
def test_a_half_precision_loss_is_scaled(count, tmp_path):
    for device in {DEVICE, "cpu"}:
        paths.run(paths.half_precision_loss, tmp_path / device, device=device, count=count)
    torch.testing.assert_close(weights_of(tmp_path / DEVICE), weights_of(tmp_path / "cpu"), rtol=0, atol=1e-2)


def test_a_recurrent_layer_keeps_small_gradients_in_bf16():
    def gradient(precision):
        sw.setup(0, device=DEVICE)
        model = nn.LSTM(8, 8, 2)
        trainer = sw.Trainer(
            model, lambda model, x: model(x)[0].float().sum(1) * 1e-10, sgd(model), precision=precision
        )
        trainer.step(torch.randn(16, 8))
        return trainer.learners[0].last_update["gradient_norm"]

    assert gradient("bf16") == pytest.approx(gradient("fp32"), rel=0.05, abs=0)


def deterministic_run(name, compile, folder, killed_at=None):
    from benchmarks.gpu_jobs import JOBS

    def kill(trainer):
        if trainer.clock.steps == killed_at:
            while not (folder / "checkpoints/step-000000007").exists():  # it is written in the background
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

    sw.setup(0, deterministic=True)
    compile = DEVICE == "cuda" and compile
    job = JOBS[name](DEVICE == "cpu")
    model = job.build()
    trainer = sw.Trainer(model, job.losses, job.optimizer(model), precision="bf16", compile=compile, run_dir=folder)
    first = trainer.clock.steps
    trainer.fit(
        sw.Batches(job.data, 8, 4), until="14 steps", checkpoint_every="7 steps", callbacks=[sw.Every("1 step", kill)]
    )
    return first


@pytest.mark.parametrize("compile", [False, "max"])
@pytest.mark.parametrize("name", ["gpt2", "resnet50"])
def test_real_models_resume_to_the_same_bits(name, compile, tmp_path):
    on_workers(1, deterministic_run, name, compile, tmp_path / "whole")
    with pytest.raises(AssertionError, match="status -9"):
        on_workers(1, deterministic_run, name, compile, tmp_path / "resumed", 10)
    assert on_workers(1, deterministic_run, name, compile, tmp_path / "resumed") == [7]
    assert_same_bits(weights_of(tmp_path / "resumed"), weights_of(tmp_path / "whole"))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "gemma3_text", "gpt_oss", "qwen3_moe", "mamba"])
def test_a_language_model_scores_and_answers_as_on_the_cpu(architecture):
    import peft

    from benchmarks.architectures import ROWS, batch_of, error, tiny, with_gradient

    targets = ["in_proj"] if architecture == "mamba" else ["c_attn", "q_proj", "v_proj"]
    model = peft.get_peft_model(tiny(architecture), peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    found = []
    for device in ("cpu", DEVICE):
        own, batch = copy.deepcopy(model).to(device), {name: each.to(device) for name, each in batch_of(ROWS).items()}
        values, gradients = with_gradient(own, huggingface.log_probs(own, batch).cpu())
        answers = huggingface.sample(own, ROWS, 3, max_new_tokens=12, stop=range(8), seeds=range(5))
        found.append((values, [each.cpu() for each in gradients], answers))
    assert error(*found) < 1e-4 and found[0][2] == found[1][2]


@pytest.mark.parametrize("flags", [[], ["--activation-checkpointing"], ["--micro-batch", 2], ["--lora", "None"]])
@pytest.mark.parametrize("name", ["llm", "dpo", "grpo"])
def test_language_recipes_replay_graphs_by_default(name, flags, tmp_path, monkeypatch):
    replay, replays = graphs.Graphs.replay, []
    monkeypatch.setattr(graphs.Graphs, "replay", lambda *given: replays.append(1) or replay(*given))
    usual = [*tiny_data(name, tmp_path / "data")[0], "--precision", "fp32", "--schedule", "12 steps", "--lr", 1e-3]
    usual += {"llm": ["--dropout", 0], "grpo": ["--max-new-tokens", 10]}.get(name, [])
    for run, choice in {"graphs": [], "plain": ["--compile", "off"]}.items():
        cli("train", name, *usual, *flags, *choice, "--optimizer", "sgd", "--run", tmp_path / run)
    torch.testing.assert_close(weights_of(tmp_path / "graphs"), weights_of(tmp_path / "plain"), rtol=0, atol=1e-6)
    assert DEVICE == "cpu" or len(replays) > 3


@needs_cuda
def test_auto_stays_within_the_gpus_memory():
    model, room = nn.Linear(4, 1), torch.cuda.get_device_properties(0).total_memory

    def objective(model, x):
        return model(x)[:, 0] + x.new_zeros(len(x), room // 4 // 20).sum(1)  # a twentieth for each example

    trainer = sw.Trainer(model, objective, sgd(model), device=DEVICE)
    trainer.fit(sw.Batches(torch.randn(128, 4), 64, "auto"), until="2 steps")
    assert 1 < trainer._state.course.micro_size < 20


def sharded_on_nccl(folder, shard):
    """On one worker FSDP2 makes no collective, so this covers its streams and the mesh."""
    if shard:
        torch.distributed.init_process_group("nccl")
    sw.setup(0)
    model = same_bits.Transformer(dropout=0.0).double()
    same_bits.train(model, same_bits.classification, same_bits.sentences(), folder, learners=sgd(model), shard=shard)


@needs_cuda
def test_sharding_through_nccl_on_one_card(tmp_path):
    for shard in (False, True):
        on_workers(1, sharded_on_nccl, tmp_path / str(shard), shard)
    assert_same(weights_of(tmp_path / "True"), weights_of(tmp_path / "False"))


def sharded_runs(root, shard):
    sw.setup(0)
    test_sharded.recurrent(root / "recurrent", kind=nn.GRU, shard=shard)
    for steps in (3, 6):
        test_sharded.tied_and_averaged(root / "resumed", steps, shard=shard)


def test_two_sharded_workers(tmp_path):
    """They use NCCL if there are two cards, and gloo if they share one."""
    for count in (1, 2):
        on_workers(count, sharded_runs, tmp_path / str(count), count > 1)
    for name in ("recurrent", "resumed"):
        assert_same(weights_of(tmp_path / "2" / name), weights_of(tmp_path / "1" / name))
