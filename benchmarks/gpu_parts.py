"""The GPU's tests and timings, in parts of at most 8 minutes: `python -m benchmarks.gpu_parts [PART ...]`.

The most telling come first. Without a GPU, the parts rehearse on the CPU with tiny models.
"""

import os
import signal
import subprocess
import sys
import time

import torch

LIMIT_SECONDS = 8 * 60
HAS_GPU = torch.cuda.is_available()
_SLOW_TESTS = "real_models or recipe or ctc or shard or two_workers"


def tests(chosen):
    return ["pytest", "tests/test_gpu.py", "-v", "--tb=short", "-p", "no:cacheprovider", "-k", chosen]


def timings(jobs, contenders, at_once=1):
    chosen = ["--jobs", *jobs.split(), "--contenders", *contenders.split(), "--at-once", str(at_once)]
    return ["benchmarks.gpu", *chosen, *["--toy"] * (not HAS_GPU)]


ALL_JOBS = "gpt2 resnet18 bert lora resnet50"
PARTS = {
    "engine": tests(f"not ({_SLOW_TESTS})"),
    "workers": tests("shard or two_workers"),
    "defaults": timings(ALL_JOBS, "plain defaults"),
    "limit": timings("gpt2 resnet18", "limit max"),
    "same-bits": tests("(real_models and not max) or ctc"),
    "limit-bert": timings("bert", "limit max expert"),
    "limit-lora": timings("lora", "limit max expert", at_once=3),
    "limit-resnet50": timings("resnet50", "limit max"),
    "recipes": tests("recipe"),
    "peers": timings(ALL_JOBS, "Lightning Trainer"),
    "same-bits-compiled": tests("real_models and max"),
    "rest": timings(ALL_JOBS, "Accelerate deterministic"),
    "expert": timings("gpt2 resnet18 resnet50", "expert"),
    "reduce-overhead": timings("gpt2 resnet18 lora", "reduce-overhead"),
}


def run(name):
    """Return whether the part has passed."""
    settings = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "SAMPLEWISE_REHEARSAL": "1"}
    print(f"\n{name}, on {torch.cuda.get_device_name() if HAS_GPU else 'the CPU'}", flush=True)
    started = time.monotonic()
    part = subprocess.Popen([sys.executable, "-m", *PARTS[name]], env=os.environ | settings, start_new_session=True)
    try:
        outcome = "failed" if part.wait(LIMIT_SECONDS) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "was stopped"
    finally:
        if part.poll() is None:
            os.killpg(part.pid, signal.SIGKILL)
    print(f"{name} {outcome} after {time.monotonic() - started:.0f} s", flush=True)
    return outcome == "passed"


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - PARTS.keys():
        sys.exit(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    sys.exit([*map(run, sys.argv[1:] or PARTS)].count(False))
