"""Kill one run at random moments, and compare it with one left alone: `python -m benchmarks.kills [--sharded]`."""

import argparse
import os
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import samplewise as sw
from tests.parallel.layouts import LAYOUTS, PLAN
from tests.processes import FORKS, PRELOADED
from tests.runs import jobs
from tests.support import assert_same_bits, logged, weights_of

WITHOUT_TENSOR = [(count, True) for count in (1, 2, 3, 4)] + [(4, LAYOUTS["hybrid"]), (2, LAYOUTS["offloaded"])]
WITH_TENSOR = [(1, False), (2, False), (3, True), (2, sw.Sharding(tensor=2, plan=PLAN, offload=True))]
WITH_TENSOR += [(2, LAYOUTS["hybrid"]), *((4, each) for name, each in LAYOUTS.items() if "tensor" in name)]


def run(function, steps, folder, callbacks):
    jobs.STEPS = steps
    function(folder, callbacks)


def main(scratch, ways, kills, steps, *, to_the_bit=True):
    """Each of the `ways` is a number of workers and a job. The first also makes the run that is left alone."""
    chance, in_writes, reached = random.Random(0), 0, []
    killed, whole = Path(scratch, "killed"), Path(scratch, "whole")
    for target in sorted(chance.sample(range(steps - 10), kills)):
        workers, function = chance.choice(ways)
        job = jobs.Job(partial(run, function, steps), killed, workers, hold_at=steps - 1)
        if chance.random() < 0.9:  # the other kills fall while the run starts or resumes
            job.wait_for(lambda job=job, target=target: job.step.value > target, pause=0.01)
        time.sleep(chance.uniform(0, 0.02 if job.step.value else 0.3))
        job.kill()
        in_writes += job.is_writing()
        reached.append(job.step.value)
    workers, function = ways[0]
    for folder in (killed, whole):
        job = jobs.Job(partial(run, function, steps), folder, workers)
        assert job.join(timeout=None) == [0] * workers
    print(f"{kills} kills at {len(set(reached))} steps, {in_writes} leaving a checkpoint half written or half removed:")
    if to_the_bit:
        assert_same_bits(weights_of(killed), weights_of(whole))
        assert logged(killed) == logged(whole)
        print(f"the weights have the same bits, and all {len(logged(whole))} logged lines are equal")
    else:
        ours, theirs = weights_of(killed), weights_of(whole)
        print(f"the weights differ by at most {max((ours[name] - theirs[name]).abs().max() for name in ours):.1e}")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sharded", action="store_true", help="an ordered run, in a random layout each time")
    parser.add_argument(
        "--tensor", action="store_true", help="a float64 run, with tensor parallelism among the layouts"
    )
    parser.add_argument("--kills", type=int, help="by default 100, or 1,000 with a changing layout")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PLACEMENTS"] = tempfile.mkdtemp(dir=scratch)
        FORKS.set_forkserver_preload([*PRELOADED, "tests.runs.jobs", "tests.support", "benchmarks.warm_start"])
        if options.sharded or options.tensor:
            job, layouts = (
                (jobs.divisible, WITH_TENSOR) if options.tensor else (jobs.sharded_and_ordered, WITHOUT_TENSOR)
            )
            ways, kills = [(count, partial(job, shard=shard)) for count, shard in layouts], options.kills or 1000
            main(scratch, ways, kills, 2 * kills + 10, to_the_bit=not options.tensor)
        else:
            main(scratch, [(2, jobs.augmented)], options.kills or 100, 1200)
