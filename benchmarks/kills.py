"""Kill one run 100 times at random moments, and compare it with one left alone: `python -m benchmarks.kills`."""

import random
import tempfile
import time
from pathlib import Path

from tests.runs import jobs
from tests.support import assert_same_bits, logged, weights_of

KILLS, STEPS, WORKERS = 100, 1200, 2


def run(folder, callbacks):
    jobs.STEPS = STEPS
    jobs.augmented(folder, callbacks)


def main(killed, whole):
    chance, in_writes, steps = random.Random(0), 0, []
    for target in sorted(chance.sample(range(STEPS - 50), KILLS)):
        job = jobs.Job(run, killed, WORKERS, hold_at=STEPS - 1)
        if chance.random() < 0.9:  # the other kills fall while the run starts or resumes
            job.wait_for(lambda job=job, target=target: job.step.value > target)
        time.sleep(chance.uniform(0, 0.02 if job.step.value else 0.3))
        job.kill()
        in_writes += job.is_writing()
        steps.append(job.step.value)
    for folder in (killed, whole):
        assert jobs.Job(run, folder, WORKERS).join() == [0] * WORKERS
    assert_same_bits(weights_of(killed), weights_of(whole))
    assert logged(killed) == logged(whole)
    print(f"{KILLS} kills at {len(set(steps))} steps, {in_writes} leaving a checkpoint half written or half removed:")
    print(f"the weights have the same bits, and all {len(logged(whole))} logged lines are equal")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch, "killed"), Path(scratch, "whole"))
