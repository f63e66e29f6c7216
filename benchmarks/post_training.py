"""The language recipes at their defaults, beside TRL: seconds per update, and peak memory. Each is timed alone."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import count
from pathlib import Path

import torch

from benchmarks.stopwatch import Stopwatch, Timed

JOBS = {
    "sft": "LoRA on 8 chats",
    "system": "the same, after a system prompt of 4 worked problems",
    "full": "all weights, on 8 chats",
    "text": "LoRA on 2 full windows of 1,024 tokens",
    "eval": "evaluating the 8 chats, with LoRA",
    "dpo": "LoRA on 4 pairs, in the first epoch",
    "grpo": "LoRA on 2 prompts, with 8 answers of up to 96 tokens each",
    "sample": "drawing those answers alone, in a script, beside `generate` as the way `padded`",
}
WAYS = ("one", "fused", "flat", "padded", "default")
"""TRL's settings: a row per pass, the same with fused attention, padding-free, or padded; and its defaults.

Only the defaults use activation checkpointing.
"""
OTHERS = ("trainer", "lightning", "eager", "compiled")
"""The Hugging Face Trainer and Lightning, at a row per pass with eager attention, on the jobs of `llm` that train.

For a GPU, also the recipe without CUDA graphs, and TRL's padded way under `torch.compile`.
"""
OURS = ("recipe", "script")
"""The command line, and a script with an ordinary padded collator."""
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_A_GPU = {"dpo": (5, 8), "grpo": (1, 5)}
"""The updates in a round, and the rounds that warm up. The other jobs have 4 and 2."""
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


def lengths(completions, **_):
    return [float(len(each[0]["content"]) % 7) for each in completions]


def turn(role, content):
    return [{"role": role, "content": content}]


def problems_in(folder):
    """GSM8K, or else Multi30k, whose sentences are to be translated three at a time."""
    if (folder / "train.jsonl").exists():
        return [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
    english, german = ((folder / f"train.{each}").read_text().splitlines() for each in ("en", "de"))
    return [
        {"question": "Translate: " + " ".join(english[n : n + 3]), "answer": " ".join(german[n : n + 3])}
        for n in range(0, 600, 3)
    ]


def rows_of(job, options):
    problems = problems_in(options.data)
    if job == "text":
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        tokens = tokenizer("\n\n".join(row["question"] for row in problems[:60])).input_ids
        return [{"text": tokenizer.decode(tokens[start : start + 1023])} for start in (0, 1023)] * options.scale
    if job == "dpo":
        answers = [turn("assistant", row["answer"]) for row in problems]
        return [
            {"prompt": turn("user", problems[n]["question"]), "chosen": answers[n], "rejected": answers[n + 4]}
            for n in range(4 * options.scale * (1 if DEVICE.type == "cpu" else 80))  # graphs must meet varying shapes
        ]
    worked = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in problems[-4:])
    system = turn("system", f"Solve the problem as in these examples.\n\n{worked}") * (job == "system")
    rows = [
        {"prompt": system + turn("user", row["question"]), "completion": turn("assistant", row["answer"])}
        for row in problems[: 8 * options.scale]
    ]
    return [{"prompt": row["prompt"]} for row in rows[: 2 * options.scale]] if job in ("grpo", "sample") else rows


def is_narrow(options):
    from samplewise.engine.update.precision import chosen_precision

    return chosen_precision(options.precision, DEVICE) == "bf16"


def parts_of(job, options, attention):
    """Return the model without dropout, as the recipes train it, and its tokenizer."""
    import transformers

    from samplewise.recipes._shared.language.loading import PLAIN_CHAT, set_dropout

    set_dropout(config := transformers.AutoConfig.from_pretrained(options.model), 0.0)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model,
        config=config,
        use_kernels=False,
        dtype=torch.bfloat16 if is_narrow(options) and job != "full" else torch.float32,
        attn_implementation=attention if is_narrow(options) and DEVICE.type == "cpu" else "sdpa",
    ).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_CHAT
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model, tokenizer


def tokenized(job, options, attention):
    """Return the model, the rows, their collator, and an optimizer."""
    import peft
    import transformers

    model, tokenizer = parts_of(job, options, attention)
    model = (
        model
        if job == "full"
        else peft.get_peft_model(model, peft.LoraConfig(**LORA, lora_dropout=options.lora_dropout))
    )

    def encoded(row):
        if "text" in row:
            return dict.fromkeys(("input_ids", "labels"), tokenizer(row["text"]).input_ids)
        prompt = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True).input_ids)
        tokens = tokenizer.apply_chat_template(row["prompt"] + row["completion"]).input_ids
        return {"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]}

    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5, fused=True)
    return model, [*map(encoded, rows_of(job, options))], transformers.DataCollatorForSeq2Seq(tokenizer), optimizer


def with_script(job, options, mark):
    import samplewise as sw
    from samplewise.integrations import huggingface

    model, rows, collate, optimizer = tokenized(job, options, "sdpa")
    batches = sw.Batches(rows, len(rows), micro_size={"system": 8, "text": 1}.get(job, 4), collate=collate)
    trainer = sw.Trainer(model, huggingface.objective, optimizer, precision=options.precision)
    while True:
        trainer.evaluate(batches) if job == "eval" else trainer.fit(batches, until=f"{trainer.clock.steps + 1} steps")
        mark()


def with_trainer(job, options, mark, folder):
    import transformers

    model, rows, collate, optimizer = tokenized(job, options, "eager")
    arguments = transformers.TrainingArguments(**trainer_settings(options, folder, len(rows), 1))
    transformers.Trainer(
        model, arguments, collate, rows, callbacks=[marking(mark)], optimizers=(optimizer, None)
    ).train()


def with_lightning(job, options, mark):
    import lightning as L
    from torch.utils.data import DataLoader

    model, rows, collate, optimizer = tokenized(job, options, "eager")

    class Module(L.LightningModule):
        def training_step(self, batch):
            return self.model(**batch, use_cache=False).loss

        def configure_optimizers(self):
            return optimizer

        def on_train_epoch_end(self):
            mark()

    module, precision = Module(), "bf16-mixed" if is_narrow(options) else 32
    module.model = model.train()
    trainer = L.Trainer(accelerator=DEVICE.type, precision=precision, accumulate_grad_batches=len(rows), barebones=True)
    trainer.fit(module, DataLoader(rows, 1, collate_fn=collate))


def drawing(way, options, mark):
    from samplewise.integrations import huggingface

    model, tokenizer = parts_of("sample", options, "sdpa" if way == "script" else "eager")
    chats, tokenizer.padding_side = [row["prompt"] for row in rows_of("sample", options)], "left"
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    padded = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(DEVICE)
    while True:
        if way == "script":
            huggingface.sample(model, prompts, 8, max_new_tokens=96)
        else:
            model.generate(**padded, num_return_sequences=8, max_new_tokens=96, do_sample=True, top_k=0)
        mark()


def with_recipe(job, way, options, mark, folder):
    import samplewise as sw
    from samplewise.cli.main import main
    from samplewise.engine.loop.step import Step
    from samplewise.recipes.dpo import Preference

    step, start = Step.__call__, Preference._at_the_start
    Step.__call__ = lambda *given, **named: (step(*given, **named), mark())[0]
    if job == "eval":
        sw.Trainer.fit = lambda trainer, batches, **_: [(trainer.evaluate(batches), mark()) for _ in range(99)]
    Preference._at_the_start = lambda self, *given: self._known.clear() or start(self, *given)
    Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows_of(job, options)))
    flags = {
        "text": ["--max-length", 1024, "--batch", 8 * options.scale],
        "dpo": ["--batch", 4 * options.scale],
        "grpo": ["--batch", 2 * options.scale, "--max-new-tokens", 96, "--reward", f"{__file__}:lengths"],
    }.get(job, ["--batch", 8 * options.scale])
    flags += ["--model", options.model, "--data", f"{folder}/rows.jsonl", "--run", f"{folder}/run", "--cache", folder]
    flags += ["--precision", options.precision, *["--compile", "off"] * (way == "eager")]
    flags += ["--validation-share", 0, "--test-share", 0, "--schedule", "99 steps", *["--lora", 16] * (job != "full")]
    sys.exit(main(["train", job if job in ("dpo", "grpo") else "llm", *map(str, flags)]))


def marking(mark):
    import transformers

    class Mark(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            mark()

    return Mark()


def trainer_settings(options, folder, size, micro):
    usual = {
        "output_dir": folder,
        "use_cpu": DEVICE.type == "cpu",
        "bf16": is_narrow(options),
        "max_steps": 99,
        "save_strategy": "no",
    }
    return usual | {"per_device_train_batch_size": micro, "gradient_accumulation_steps": size // micro, "report_to": []}


def with_trl(job, way, options, mark, folder):
    import datasets
    import peft
    import trl

    model, tokenizer = parts_of(job, options, "sdpa" if way in ("default", "fused") else "eager")
    rows = rows_of(job, options)
    size = {"grpo": 16 * options.scale, "dpo": 4 * options.scale}.get(job, len(rows))
    usual = trainer_settings(options, folder, size, micro := 1 if way in ("one", "fused") else size)
    usual |= {"gradient_checkpointing": way == "default", "torch_compile": way == "compiled"}
    parts = {
        "train_dataset": datasets.Dataset.from_list(rows),
        "callbacks": [marking(mark)],
        "processing_class": tokenizer,
    }
    parts["peft_config"] = None if job == "full" else peft.LoraConfig(**LORA, lora_dropout=options.lora_dropout)
    padding = None if DEVICE.type == "cpu" else 64  # cuDNN plans its attention anew for each length
    if job == "grpo":
        trl.GRPOTrainer(
            model,
            lengths,
            trl.GRPOConfig(pad_to_multiple_of=padding, num_generations=8, max_completion_length=96, **usual),
            **parts,
        ).train()
    elif job == "dpo":
        trl.DPOTrainer(model, args=trl.DPOConfig(pad_to_multiple_of=padding, **usual), **parts).train()
    else:
        config = trl.SFTConfig(padding_free=way == "flat", max_length=None, per_device_eval_batch_size=micro, **usual)
        trainer = trl.SFTTrainer(model, config, eval_dataset=parts["train_dataset"], **parts)
        while job == "eval":
            trainer.evaluate()
            mark()
        trainer.train()


def measure(job, way, options):
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    pace = (1, 1) if DEVICE.type == "cpu" else ON_A_GPU.get(job, (4, 2))
    profile = options.profile / f"{job}-{way}.txt" if options.profile and way in OURS else None
    stopwatch = Stopwatch(*pace, options.steps, profile)
    updates, marks = count(1), []

    def mark():
        marks.append(time.time())
        try:
            stopwatch(next(updates))
        except Timed as timed:
            print(json.dumps([timed.seconds, timed.megabytes, marks[0]]), flush=True)
            raise SystemExit from None

    with tempfile.TemporaryDirectory() as folder:
        if job == "sample":
            drawing(way, options, mark)
        if way in ("recipe", "eager"):
            with_recipe(job, way, options, mark, folder)
        if way == "trainer":
            with_trainer(job, options, mark, folder)
        if way == "lightning":
            with_lightning(job, options, mark)
        with_script(job, options, mark) if way == "script" else with_trl(job, way, options, mark, folder)


def with_random_weights(name, folder):
    import transformers

    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    with DEVICE:
        config = transformers.AutoConfig.from_pretrained(name)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def in_own_process(job, way, model):
    command, started = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--model", model], time.time()
    done = subprocess.run([*command, "--only", job, way], capture_output=True, text=True)
    if done.returncode:
        print(done.stderr[-4000:], file=sys.stderr)
        return f"{job:8}{way:9}failed"
    seconds, memory, first = json.loads(done.stdout.splitlines()[-1])
    return f"{job:8}{way:9}{seconds:8.4g} s {memory:6.0f} MB, first update done after {first - started:.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/gsm8k"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--ways", nargs="*", default=OURS + WAYS, choices=OURS + WAYS + OTHERS)
    parser.add_argument("--precision", default="auto", choices=("auto", "fp32"))
    parser.add_argument("--lora-dropout", type=float, default=0.0, help="for the script and TRL")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=3, help="rounds to time; on a CPU, a round is one update")
    parser.add_argument("--scale", type=int, default=1, help="multiplies each job's batch")
    parser.add_argument("--random-weights", action="store_true", help="take only the model's config and tokenizer")
    parser.add_argument("--at-once", type=int, default=1, help="how many warm up side by side, on a GPU")
    parser.add_argument("--profile", type=Path, help="a folder for our kernels and Python calls")
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        measure(*options.only, options)
    pairs = [
        (job, way)
        for job in options.jobs
        for way in (("script", "padded") if job == "sample" else options.ways)
        if way not in ("flat", "script") or job not in ("dpo", "grpo")
    ]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.at_once) as pool:
        if options.random_weights:
            with_random_weights(options.model, folder)
        model, lines = folder if options.random_weights else options.model, []
        for start in range(0, len(pairs), options.at_once):
            wave = [pool.submit(in_own_process, *pair, model) for pair in pairs[start : start + options.at_once]]
            for future in as_completed(wave):
                print(future.result(), flush=True)
                lines.append(future.result())
    sys.exit(sum(line.endswith("failed") for line in lines))


if __name__ == "__main__":
    main()
