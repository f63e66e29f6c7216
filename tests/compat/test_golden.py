"""The trajectories that one process of CNTK or TF-Slim recorded."""

import copy

import pytest
import torch

import samplewise as sw
from tests.compat.replay import CASES, FILES, assert_follows, flat, micro_batches, replay, trainer_for
from tests.support import assert_same, assert_same_bits

ALONE = [name for name, case in CASES.items() if len(case["runs"]) == 1]
STEPPED = [name for name in ALONE if "quirk" not in CASES[name] and name != "sgd_list_by_sweep"]


def test_all_cases_are_here():
    assert len(CASES) == 70
    assert sum("quirk" in case for case in CASES.values()) == 4
    assert FILES[0]["problem"] == FILES[1]["problem"]


@pytest.mark.parametrize("name", STEPPED)
def test_follows_the_original(name):
    case = CASES[name]
    (calls,) = case["runs"]
    results = replay(case, calls)
    assert_follows(results, calls, case["atol"])
    for result, call in zip(results, calls, strict=True):
        assert result["loss"] == pytest.approx(call["loss"], rel=1e-5)
        if "seen" in call:
            assert result["seen"] == call["seen"]
        if "summaries" in call:
            assert result["summaries"] == pytest.approx(call["summaries"], rel=1e-5)


@pytest.mark.parametrize("name", ALONE)
def test_ignores_the_split_and_resumes_to_the_same_bits(name, tmp_path):
    case = CASES[name]
    (calls,) = case["runs"]
    whole, split = replay(case, calls), replay(case, calls, pieces=3)
    resumed = replay(case, calls, pieces=3, run_dir=tmp_path, restart_after=[4])
    assert_same([each["params"] for each in split], [each["params"] for each in whole])
    assert_same_bits(resumed, split)


def test_a_sweep_is_an_epoch():
    case = CASES["sgd_list_by_sweep"]
    (calls,) = case["runs"]
    remaining, results = iter(calls), []

    class Sweeps:
        def __iter__(self):
            for call in remaining:
                yield from micro_batches(call)
                if call.get("sweep_end"):
                    return

    record = sw.Every("1 step", lambda trainer: results.append({"params": flat(trainer.model)}))
    trainer_for(case).fit(Sweeps(), until=f"{len(calls)} steps", callbacks=[record])
    assert_follows(results, calls, case["atol"])


def test_a_zero_rate_is_only_a_pause():
    case = CASES["sgd_zero_rate_stalls_schedule"]
    (calls,) = case["runs"]
    results = replay(case, calls)
    assert_follows(results[:4], calls[:4], case["atol"])
    assert not torch.equal(results[4]["params"], results[3]["params"])
    assert results[-1]["seen"] == 54


def test_a_new_schedule_keeps_its_own_unit():
    case = CASES["sgd_reset_keeps_reference_size"]
    (calls,) = case["runs"]
    per_minibatch = copy.deepcopy(calls)
    for call in per_minibatch[3:]:
        rate = 0.02 * (call["rows"][1] - call["rows"][0])
        call["reset_learning_rate"] = {"fn": "learning_parameter_schedule", "value": rate}
    assert_same(replay(case, calls), replay(case, per_minibatch))


def test_a_bare_new_rate_keeps_the_old_unit():
    case = CASES["sgd_reset_keeps_reference_size"]
    calls = copy.deepcopy(case["runs"][0])
    calls[3]["reset_learning_rate"] = 0.02
    assert_follows(replay(case, calls), calls, case["atol"])
