"""Each recipe from end to end, on tiny files in its real format."""

import json
import math
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from samplewise.cli.main import main
from samplewise.recipes import CATALOG
from tests.processes import in_a_process
from tests.recipes import tiny
from tests.support import assert_same_bits, cli, logged, weights_of

STEPS = 12
PERIODS = ["--until", f"{STEPS} steps", "--checkpoint-every", "4 steps", "--validate-every", "3 steps"]


def train_until_killed(arguments):
    """Die by SIGKILL as a checkpoint is about to appear, when the logs are ahead of the last one."""

    def watch(event, details):
        written = event == "os.rename" and re.fullmatch(r"\.step-(\d+)\.partial", Path(details[0]).name)
        if written and int(written[1]) > STEPS / 2:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    main([str(argument) for argument in arguments])


@pytest.mark.parametrize("name", CATALOG)
def test_train_kill_resume_eval_predict_and_export(name, tmp_path):
    flags, inputs = tiny.make(name, tmp_path / "my données")
    whole, run = tmp_path / "whole", tmp_path / "killed à mi-chemin"
    train = ["train", name, *PERIODS, *flags, "--run"]
    cli(*train, whole, "--dry-run")
    assert not whole.exists()
    cli(*train, whole)

    victim = in_a_process(train_until_killed, [*train, run])
    assert victim.status == -signal.SIGKILL, victim.err
    assert re.search("going on from step [1-6] ", cli(*train, run).err)
    assert_same_bits(weights_of(run), weights_of(whole))
    assert logged(run) == logged(whole) != []

    metrics = json.loads(cli("eval", run, "--json").out)
    assert metrics and all(map(math.isfinite, metrics.values()))
    bounded = [each.removesuffix("_low") for each in metrics if each.endswith("_low")]
    assert bounded
    assert all(metrics[f"{each}_low"] - 1e-6 <= metrics[each] <= metrics[f"{each}_high"] + 1e-6 for each in bounded)
    assert metrics == json.loads(cli("eval", whole, "--json").out)

    files = set(tmp_path.rglob("*"))
    assert cli("predict", run, *inputs).out or set(tmp_path.rglob("*")) > files

    cli("export", run)  # it checks the model against onnxruntime
    assert list(run.rglob("export/*.safetensors" if name in ("llm", "dpo", "grpo") else "*.onnx"))
