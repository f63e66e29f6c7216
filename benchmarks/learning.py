"""Held-out curves of `llm`, `dpo` and `grpo`, or of TRL at the same settings. One function scores both."""

import argparse
import json
import random
import re
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

from benchmarks.post_training import LORA, is_narrow, parts_of, problems_in, turn
from samplewise.integrations import huggingface

SETTINGS = {"full": (8, 1e-4, 16), "dpo": (4, 2e-4, 24), "grpo": (4, 3e-4, 24)}
"""The batch, the learning rate and the steps."""
HELD_OUT, ANSWER_TOKENS, POINTS = 48, 12, 4


def is_the_sum(completions, answer, **_):
    lasts = (re.findall(r"\d+", each[0]["content"])[-1:] for each in completions)
    return [float(last == [right]) for last, right in zip(lasts, answer, strict=True)]


def rows_of(job, folder):
    if job == "grpo":
        sums = random.Random(0).sample([(a, b) for a in range(1, 13) for b in range(1, 13)], 144)
        return [{"prompt": turn("user", f"What is {a} + {b}?"), "answer": str(a + b)} for a, b in sums]
    if job == "full":
        problems = problems_in(folder)
        return [{"prompt": turn("user", x["question"]), "completion": turn("assistant", x["answer"])} for x in problems]
    solved = map(json.loads, (folder / "example_model_solutions.jsonl").read_text().splitlines())
    return [
        {
            "prompt": turn("user", row["question"]),
            "chosen": turn("assistant", row["ground_truth"]),
            "rejected": turn("assistant", row["6b_finetuning"]["solution"]),
        }
        for row in solved
        if not row["6b_finetuning"]["is_correct"]
    ]


def scorer(job, rows, tokenizer):
    """Return a function of the model. A pair counts as right if its chosen answer has gained more since the start."""
    prompts = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True).input_ids for row in rows]
    collate, start = transformers.DataCollatorForSeq2Seq(tokenizer), []

    def totals(model, number, columns):
        row, length = rows[number], len(prompts[number])
        chats = [tokenizer.apply_chat_template(row["prompt"] + row[name]).input_ids for name in columns]
        batch = collate([{"input_ids": each, "labels": [-100] * length + each[length:-1] + [-100]} for each in chats])
        return huggingface.log_probs(model, batch).sum(1), (batch["labels"] != -100).sum()

    def loss(model):
        sums, counts = zip(*(totals(model, number, ["completion"]) for number in range(len(rows))), strict=True)
        return float(-sum(sums) / sum(counts))

    def accuracy(model):
        leads = torch.stack([totals(model, number, ["rejected", "chosen"])[0].diff() for number in range(len(rows))])
        start.append(leads)
        return float(((leads - start[0]).sign() + 1).mean() / 2)

    def reward(model):
        groups = huggingface.sample(model, prompts, 4, max_new_tokens=ANSWER_TOKENS, seeds=range(len(rows)))
        texts = [turn("assistant", tokenizer.decode(each, True)) for group in groups for each in group]
        return sum(is_the_sum(texts, [row["answer"] for row in rows for _ in range(4)])) / len(texts)

    return {"full": loss, "dpo": accuracy, "grpo": reward}[job]


def with_recipe(job, rows, options, mark, folder):
    from samplewise.cli.main import main
    from samplewise.engine.loop.step import Step

    step, (batch, rate, steps) = Step.__call__, SETTINGS[job]
    Step.__call__ = lambda self, *given, **named: (step(self, *given, **named), mark(self._context.model))[0]
    Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--model", options.model, "--data", f"{folder}/rows.jsonl", "--run", f"{folder}/run", "--cache", folder]
    flags += ["--validation-share", 0, "--test-share", 0, "--schedule", f"{steps} steps", "--seed", options.seed]
    # `llm` counts windows, and three of them hold about eight of these chats.
    flags += ["--lr", rate, *(["--batch", 3] if job == "full" else ["--batch", batch, "--lora", 16])]
    flags += ["--max-new-tokens", ANSWER_TOKENS, "--reward", f"{__file__}:is_the_sum"] * (job == "grpo")
    assert not main(["train", "llm" if job == "full" else job, *map(str, flags)])


def with_trl(job, rows, options, mark, folder):
    import datasets
    import peft
    import trl

    class Mark(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            mark(model)

    (model, tokenizer), (batch, rate, steps) = parts_of(job, options, "eager"), SETTINGS[job]
    usual = {"output_dir": folder, "use_cpu": True, "bf16": is_narrow(options), "save_strategy": "no", "report_to": []}
    usual |= {"max_steps": steps, "learning_rate": rate, "adam_beta2": 0.95, "weight_decay": 0.01, "seed": options.seed}
    usual |= {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}}
    usual |= {"per_device_train_batch_size": 8 if job == "grpo" else 1, "gradient_accumulation_steps": batch}
    usual |= {"gradient_checkpointing": False, "disable_tqdm": True}
    parts = {"train_dataset": datasets.Dataset.from_list(rows), "callbacks": [Mark()], "processing_class": tokenizer}
    parts["peft_config"] = None if job == "full" else peft.LoraConfig(**LORA)
    if job == "grpo":
        config = trl.GRPOConfig(num_generations=8, max_completion_length=ANSWER_TOKENS, **usual)
        trl.GRPOTrainer(model, is_the_sum, config, **parts).train()
    elif job == "dpo":
        trl.DPOTrainer(model, args=trl.DPOConfig(**usual), **parts).train()
    else:
        trl.SFTTrainer(model, trl.SFTConfig(**usual), **parts).train()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=SETTINGS)
    parser.add_argument("contender", choices=("recipe", "trl"))
    parser.add_argument("--data", type=Path, default=Path("data/gsm8k"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(precision="auto")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    job, (batch, _, steps) = options.job, SETTINGS[options.job]
    rows, (model, tokenizer) = rows_of(job, options.data), parts_of(job, options, "sdpa")
    score, curve, made = scorer(job, rows[:HELD_OUT], tokenizer), [], iter(range(steps + 1))

    def mark(model):
        if next(made) % (steps // POINTS) == 0:
            with torch.no_grad(), torch.autocast("cpu", enabled=is_narrow(options)):
                curve.append(score(model))

    mark(model)
    with tempfile.TemporaryDirectory() as folder:
        train = with_recipe if options.contender == "recipe" else with_trl
        train(job, rows[HELD_OUT : HELD_OUT + batch * steps], options, mark, folder)
    print(f"{job}, {options.contender}, seed {options.seed}:", *(f"{each:.3f}" for each in curve))


if __name__ == "__main__":
    main()
