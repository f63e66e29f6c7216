"""MLflow on a real local store, and W&B offline."""

import json
import math
import os
import random
import struct
import threading
from functools import partial

import pytest

import samplewise as sw
from samplewise.integrations import tracking
from samplewise.integrations.mlflow import MLflow
from samplewise.integrations.wandb import WandB
from tests import s3 as server
from tests.manual import blocks
from tests.problems import mlp, regression, sgd, squared_error
from tests.recipes import tiny
from tests.runs.test_remote import (  # noqa: F401
    bucket,
    in_environment,
    kill_during_an_upload,
    relay,
    train,
    url,
    wait_for,
    wipe,
)
from tests.support import assert_same_bits, cli, logged


@pytest.fixture(scope="module", autouse=True)
def store(tmp_path_factory):
    """Keeps both clients on this machine, whatever the user has configured. Gives MLflow's address."""
    home = tmp_path_factory.mktemp("trackers")
    settings = {
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "WANDB_MODE": "offline",
        "WANDB_BASE_URL": f"http://127.0.0.1:{server.free_port()}",
        "WANDB_API_KEY": "0" * 40,
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    } | {f"WANDB_{kind}DIR": str(home) for kind in ("", "CONFIG_", "CACHE_", "DATA_")}
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("MLFLOW_", "_MLFLOW_", "WANDB_", "OTEL_"))]:
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.chdir(home)
        patch.setattr(tracking, "_PAUSE_SECONDS", 0.02)
        mlflow_runs("none")  # makes the database, before two processes try to
        yield settings["MLFLOW_TRACKING_URI"]
        import wandb

        wandb.teardown()


def mlflow_runs(experiment):
    """Return each run, with its points by metric."""
    from mlflow import MlflowClient

    client = MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    known = client.get_experiment_by_name(experiment)

    def points(run, name):
        return sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, name))

    runs = client.search_runs([known.experiment_id], order_by=["start_time"]) if known else []
    return [(run, {name: points(run, name) for name in run.data.metrics}) for run in runs]


def points_in(folder):
    points = {}
    for line in logged(folder):
        for name, value in line["metrics"].items():
            points.setdefault(f"{line['split']}/{name}", []).append((line["clock"]["steps"], value))
    return points


def test_mlflow_continues_a_resumed_run(tmp_path):
    for steps in (3, 6):
        train(tmp_path / "run", f"{steps} steps", [MLflow("resumed", params={"width": 256, "until": steps})])
    ((run, points),) = mlflow_runs("resumed")
    assert points == points_in(tmp_path / "run") and len(points["train/loss"]) == 6
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert (run.data.params, run.data.tags["changed.until"]) == ({"width": "256", "until": "3"}, "6")


def test_mlflow_takes_any_metric_with_no_run_folder():
    odd = sw.Every("1 step", lambda trainer: trainer.log.scalars({"recall@5": math.nan}, split="test"))
    train(None, "2 steps", [odd, MLflow("odd")])
    ((_, points),) = mlflow_runs("odd")
    assert [step for step, value in points["test/recall_5"] if math.isnan(value)] == [1, 2]


def crash(trainer):
    raise ZeroDivisionError


def test_mlflow_keeps_one_run_that_failed_before_its_first_checkpoint(tmp_path):
    first = MLflow("early")
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, callbacks=[first, sw.Every("1 step", crash)])
    assert mlflow_runs("early")[0][0].info.status == "FAILED" and not list(tmp_path.glob("checkpoints/*"))
    train(tmp_path, callbacks=[MLflow("early")])
    assert [points for _, points in mlflow_runs("early")] == [points_in(tmp_path)]


class Lagging(MLflow):
    """Its process is killed before step 3 has been sent."""

    def write(self, lines):
        super().write([line for line in lines if line.clock["steps"] < 3])


def tracked(folder, callbacks, kind=Lagging):
    return train(folder, "12 steps", [kind("spot"), *callbacks], frozen=False)


def test_a_run_on_s3_is_killed_during_an_upload_and_mlflow_shows_it_whole(url, relay, bucket, tmp_path):  # noqa: F811
    kill_during_an_upload(tracked, url, relay, bucket, after=lambda: any(each for _, each in mlflow_runs("spot")))
    wipe()
    resumed, whole = tracked(url, [], MLflow), train(tmp_path / "whole", "12 steps", frozen=False)
    assert resumed.resumed
    assert_same_bits(resumed.model.state_dict(), whole.model.state_dict())
    assert [points for _, points in mlflow_runs("spot")] == [points_in(tmp_path / "whole")]


def test_a_slow_or_failing_tracker_stalls_no_step_and_catches_up(tmp_path):
    last_step, failures = threading.Event(), [OSError("down")]

    class Troubled(MLflow):
        def open(self, *arguments):
            assert last_step.wait(60)
            super().open(*arguments)

        def write(self, lines):
            if lines and failures:
                raise failures.pop()
            super().write(lines)

    with pytest.warns(sw.SamplewiseWarning, match=r"cannot log to MLflow \(OSError: down\)"):
        train(tmp_path, callbacks=[Troubled("troubled"), sw.Every("8 steps", lambda trainer: last_step.set())])
    assert [points for _, points in mlflow_runs("troubled")] == [points_in(tmp_path)]


def test_a_server_that_is_down_costs_nothing_and_gets_the_run_later(tmp_path, store):
    down = MLflow("late", tracking_uri=f"http://me:hidden-word@127.0.0.1:{server.free_port()}", patience=0.1)
    with pytest.warns(sw.SamplewiseWarning) as warned:
        train(tmp_path, callbacks=[down, sw.Every("8 steps", lambda trainer: wait_for(lambda: warned))])
    down.open = down.write = down.close = lambda *arguments: None  # lets its thread end
    said = [str(each.message) for each in warned]
    assert "cannot log to MLflow" in said[0] and "MLflow(...).send(folder)" in said[-1]
    assert "hidden-word" not in repr(said)
    generator = random.getstate()
    for _ in range(2):
        MLflow("late").send(tmp_path)
    assert random.getstate() == generator  # in a live run, a draw would fall inside a seeded step
    assert [points for _, points in mlflow_runs("late")] == [points_in(tmp_path)]


def wandb_records(path):
    """Read an offline run: a log in LevelDB's format, of blocks that hold the pieces of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, record, block = path.read_bytes(), 7, b"", 32768
    while place + 7 <= len(content):
        if block - place % block < 7:
            place += block - place % block
            continue
        _, length, kind = struct.unpack_from("<IHB", content, place)
        record, place = record + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(record)
            record = b""


def test_wandb_continues_one_run_after_a_failure_before_the_first_checkpoint_and_after_a_resume(tmp_path):
    def tracker(start):
        return WandB("tests", dir=tmp_path / start, settings={"x_disable_stats": True, "x_disable_meta": True})

    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", callbacks=[tracker("a"), sw.Every("1 step", crash)])
    train(tmp_path / "run", "3 steps", [tracker("b")])
    train(tmp_path / "run", "6 steps", [tracker("c")])
    starts = [list(wandb_records(path)) for path in sorted(tmp_path.glob("?/wandb/offline-run-*/*.wandb"))]
    runs = {(each.run.project, each.run.run_id) for records in starts for each in records if each.HasField("run")}
    assert len(starts) == 3 and runs == {("tests", (tmp_path / "run/wandb.id").read_text().strip())}
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in starts[-1]
        if each.HasField("history")
    ]
    assert [(row["clock/steps"], row["train/loss"]) for row in rows] == points_in(tmp_path / "run")["train/loss"]


def test_wandb_leaves_the_global_generator_alone(tmp_path):
    train(tmp_path, "1 step")
    generator = random.getstate()
    WandB(settings={"x_disable_stats": True, "x_disable_meta": True}).send(tmp_path)
    assert random.getstate() == generator


def test_a_mistyped_option_of_wandb_is_refused_at_once():
    with pytest.raises(sw.UserError, match=r"takes no confg=; did you mean 'config'"):
        WandB(confg={})


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quiet = partial(WandB, dir=tmp_path, settings={"x_disable_stats": True, "x_disable_meta": True})
    monkeypatch.setattr("samplewise.integrations.wandb.WandB", quiet)
    trainer = sw.Trainer(model := mlp(), squared_error, sgd(model), run_dir="runs/mnist")
    exec("".join(blocks("docs/report.md", "py")), {"trainer": trainer, "batches": sw.Batches(regression(), 37)})
    assert [points for _, points in mlflow_runs("digits")] == [points_in("runs/mnist")]
    assert list(tmp_path.glob("wandb/offline-run-*/*.wandb"))


@pytest.mark.parametrize("recipe", ["flow", "ppo"], ids=["fit", "rounds"])
def test_a_recipe_logs_to_the_tracker_that_its_flag_names(recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", recipe)
    flags, _ = tiny.make(recipe, tmp_path / "data")
    cli("train", recipe, *flags, "--until", "2 steps", "--run", tmp_path / "run", "--tracker", "mlflow")
    [(run, points)] = mlflow_runs(recipe)
    assert points == points_in(tmp_path / "run") and run.data.params["recipe"] == recipe
