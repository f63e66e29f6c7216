"""The hold-out, the digests that it stands on, and the interval of a score."""

import json

import numpy as np
import pytest
import torch

import samplewise as sw

SHARES = {"validation": 0.1, "test": 0.2}


def keys_of(numbers):
    return sw.HoldOut.keys(f"example {number}" for number in numbers)


def members(numbers, **options):
    keys = keys_of(numbers)
    rows = sw.HoldOut.cut(keys, **SHARES, **options).rows(keys, options.get("groups"))
    return {split: set(np.asarray(numbers)[chosen].tolist()) for split, chosen in rows.items()}


def test_order_copies_and_added_examples_move_nothing():
    first = members(range(2000))
    assert [len(each) / 2000 for each in first.values()] == pytest.approx([0.7, 0.1, 0.2], abs=0.03)
    assert members(np.random.default_rng(0).permutation([*range(2000), *range(500)])) == first
    assert all(first[split] <= grown for split, grown in members(range(3000)).items())


@pytest.mark.parametrize("seed", range(40))
def test_few_examples_fill_every_split_and_keep_every_class_in_training(seed):
    random = np.random.default_rng(seed)
    numbers = random.choice(10**6, random.integers(6, 15), replace=False)
    labels = np.arange(len(numbers)) % 4
    found = members(numbers, labels=labels)
    assert all(found.values()) and sum(map(len, found.values())) == len(numbers)
    assert {label for number, label in zip(numbers, labels, strict=True) if number in found["train"]} == {0, 1, 2, 3}
    assert members(numbers[::-1], labels=labels[::-1]) == found


def test_groups_stay_together_and_their_copies_of_training_examples_are_not_scored():
    numbers = [*range(300), *[-1] * 30]
    groups = [f"Site {row % 30}" if row % 7 else f"site {row % 30} " for row in range(330)]
    found = members(numbers, groups=groups)
    sites = [{number % 30 for number in each - {-1}} for each in found.values()]
    assert all(sites) and sum(map(len, sites)) == 30
    assert [-1 in each for each in found.values()] == [True, False, False]


@pytest.mark.parametrize("numbers", [range(2), [*range(10)] * 40])
def test_too_few_different_examples_are_refused(numbers):
    with pytest.raises(sw.UserError, match=r"rows\.csv has \d+ examples in \d+ different forms"):
        sw.HoldOut.cut(keys_of(numbers), validation=0.05, test=0.05, source="rows.csv")


@pytest.mark.parametrize("count", [5, 3000])
def test_eval_never_scores_what_was_trained_on(count):
    keys = keys_of(range(count))
    rule = sw.HoldOut(**json.loads(json.dumps(sw.HoldOut.cut(keys, **SHARES).fact)))

    def scored(numbers, is_given):
        rows = rule.rows_to_score(keys_of(numbers), split="test", is_given=is_given, source="rows.csv")
        return set(np.asarray(numbers)[rows].tolist())

    rows = rule.rows(keys)
    for is_given in (False, True):
        assert {*rows["test"]} == scored(range(count + 50)[::-1], is_given) & {*range(count)}
    with pytest.raises(sw.UserError, match="has changed since training"):
        scored(range(-count, 0), False)
    with pytest.raises(sw.UserError, match="was trained on, so its score would be too good"):
        scored(rows["train"][::2], True)
    with pytest.warns(sw.SamplewiseWarning, match="all 40 examples are scored"):
        assert len(scored(range(-40, 0), True)) == 40


def test_a_series_is_cut_in_order():
    assert [*sw.HoldOut.in_order(100, **SHARES).values()] == [range(70), range(70, 80), range(80, 100)]


def test_stored_runs_can_rely_on_the_hashes():
    assert sw.digest("é", 1.5, np.arange(3), {"a": [None, b"x"]}, torch.ones(2)) == "1e2ae7c154c4d4a2f18b42c17f2c3a58"
    assert [*sw.HoldOut.keys(["a", ("a", 1)]), *sw.HoldOut.keys(np.eye(1))] == [
        16629034431890738719,
        18004119064823882708,
        7064932199564934657,
    ]


def test_a_digest_follows_the_content_and_not_the_storage(tmp_path):
    array = np.random.default_rng(0).normal(size=(700, 1000))
    changed = array.copy()
    changed[-1, -1] += 1e-9
    assert sw.digest(array) == sw.digest(np.asfortranarray(array)) == sw.digest(array.astype(">f8"))
    assert len({sw.digest(each) for each in (array, changed, array.reshape(1000, 700), array[:0])}) == 4
    assert (sw.HoldOut.keys(array) != sw.HoldOut.keys(changed)).tolist() == [False] * 699 + [True]
    assert sw.digest(torch.eye(2, dtype=torch.bfloat16)[:1, 0]) == sw.digest(torch.ones(1, dtype=torch.bfloat16))
    for name in ("here", "there"):
        (tmp_path / name / "inner").mkdir(parents=True)
        (tmp_path / name / "inner" / "file").write_text("same")
        (tmp_path / name / ".DS_Store").write_text(name)
        (tmp_path / name / "inner" / "loop").symlink_to(tmp_path / name)
    assert sw.digest(tmp_path / "here") == sw.digest(tmp_path / "there")
    (tmp_path / "there" / "inner" / "file").write_text("sane")
    assert sw.digest(tmp_path / "here") != sw.digest(tmp_path / "there")


@pytest.mark.parametrize("kind", ["booleans", "numbers", "ratios", "groups"])
def test_an_interval_covers_the_true_score_19_times_in_20(kind):
    random, covered = np.random.default_rng(0), []
    for _ in range(2000):
        words, skill = random.integers(5, 30, 20), random.beta(4, 1, 8).repeat(25)
        found = {
            "booleans": lambda: sw.interval("score", random.random(20) < 0.8),
            "numbers": lambda: sw.interval("score", random.normal(0.8, 1, 6)),
            "ratios": lambda words=words: sw.interval("score", random.binomial(words, 0.8), words),
            "groups": lambda skill=skill: sw.interval("score", random.random(200) < skill, groups=np.arange(200) // 25),
        }[kind]()
        covered.append(found["score_low"] <= 0.8 <= found["score_high"])
    assert 0.92 < np.mean(covered) < 0.985
