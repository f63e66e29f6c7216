"""The language recipes at their defaults, beside TRL: seconds per update, and peak memory. Each runs alone."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path

from benchmarks.timing import peak_megabytes

JOBS = {
    "sft": "LoRA on 8 chats",
    "system": "the same, after a system prompt of 4 worked problems",
    "full": "all weights, on 8 chats",
    "text": "LoRA on 2 full windows of 1,024 tokens",
    "dpo": "LoRA on 4 pairs, in the first epoch",
    "grpo": "LoRA on 2 prompts, with 8 answers of up to 96 tokens each",
}
WAYS = ("one", "flat", "padded", "default")
"""TRL's settings: a row per pass, padding-free or padded, all without activation checkpointing; and its defaults."""


def lengths(completions, **_):
    return [float(len(each[0]["content"]) % 7) for each in completions]


def turn(role, content):
    return [{"role": role, "content": content}]


def rows_of(job, options):
    problems = [json.loads(line) for line in (options.data / "train.jsonl").read_text().splitlines()]
    if job == "text":
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        tokens = tokenizer("\n\n".join(row["question"] for row in problems[:60])).input_ids
        return [{"text": tokenizer.decode(tokens[start : start + 1023])} for start in (0, 1023)]
    if job == "dpo":
        answers = [turn("assistant", row["answer"]) for row in problems[:8]]
        return [
            {"prompt": turn("user", problems[n]["question"]), "chosen": answers[n], "rejected": answers[n + 4]}
            for n in range(4)
        ]
    worked = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in problems[-4:])
    system = turn("system", f"Solve the problem as in these examples.\n\n{worked}") * (job == "system")
    rows = [
        {"prompt": system + turn("user", row["question"]), "completion": turn("assistant", row["answer"])}
        for row in problems[:8]
    ]
    return [{"prompt": row["prompt"]} for row in rows[:2]] if job == "grpo" else rows


def with_samplewise(job, options, mark, folder):
    from samplewise.cli.main import main
    from samplewise.engine.loop.step import Step
    from samplewise.recipes.dpo import Preference

    step, start = Step.__call__, Preference._at_the_start
    Step.__call__ = lambda *given, **named: (step(*given, **named), mark())[0]
    Preference._at_the_start = lambda self, *given: self._known.clear() or start(self, *given)
    Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows_of(job, options)))
    flags = {
        "text": ["--max-length", 1024],
        "dpo": ["--batch", 4],
        "grpo": ["--batch", 2, "--max-new-tokens", 96, "--reward", f"{__file__}:lengths"],
    }.get(job, [])
    flags += ["--model", options.model, "--data", f"{folder}/rows.jsonl", "--run", f"{folder}/run", "--cache", folder]
    flags += ["--validation-share", 0, "--test-share", 0, "--schedule", "99 steps", *["--lora", 16] * (job != "full")]
    sys.exit(main(["train", job if job in ("dpo", "grpo") else "llm", *map(str, flags)]))


def with_trl(job, way, options, mark, folder):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    from samplewise.engine.update.precision import chosen_precision

    class Mark(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            mark()

    is_narrow, rows = chosen_precision("auto", torch.device("cpu")) == "bf16", rows_of(job, options)
    dtype = torch.bfloat16 if is_narrow and job != "full" else torch.float32
    attention = "eager" if is_narrow and way != "default" else "sdpa"
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype, attn_implementation=attention)
    size = 16 if job == "grpo" else len(rows)
    micro = 1 if way == "one" else size
    usual = {"output_dir": folder, "use_cpu": True, "bf16": is_narrow, "max_steps": 99, "save_strategy": "no"}
    usual |= {"per_device_train_batch_size": micro, "gradient_accumulation_steps": size // micro, "report_to": []}
    usual["gradient_checkpointing"] = way == "default"
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    parts = {"train_dataset": datasets.Dataset.from_list(rows), "callbacks": [Mark()]}
    parts["peft_config"] = None if job == "full" else lora
    if job == "grpo":
        trl.GRPOTrainer(
            model, lengths, trl.GRPOConfig(num_generations=8, max_completion_length=96, **usual), **parts
        ).train()
    elif job == "dpo":
        trl.DPOTrainer(model, args=trl.DPOConfig(**usual), **parts).train()
    else:
        trl.SFTTrainer(model, trl.SFTConfig(padding_free=way == "flat", max_length=None, **usual), **parts).train()


def measure(job, way, options):
    import torch

    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    marks = []

    def mark():
        marks.append(time.time())
        if len(marks) > options.steps:
            seconds = statistics.median(end - start for start, end in pairwise(marks))
            print(json.dumps([seconds, peak_megabytes(), marks[0]]), flush=True)
            raise SystemExit

    with tempfile.TemporaryDirectory() as folder:
        with_samplewise(job, options, mark, folder) if way == "ours" else with_trl(job, way, options, mark, folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/gsm8k"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--ways", nargs="*", default=WAYS, choices=WAYS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=3, help="updates to time, after the first")
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        measure(*options.only, options)
    for job in options.jobs:
        for way in ("ours", *(way for way in options.ways if way != "flat" or job not in ("dpo", "grpo"))):
            command, started = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only", job, way], time.time()
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(done.stderr[-2000:])
            seconds, memory, first = json.loads(done.stdout.splitlines()[-1])
            print(
                f"{job:8}{way:8}{seconds:6.2f} s {memory:6.0f} MB, first update done after {first - started:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
