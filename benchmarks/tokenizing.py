"""Seconds and peak memory to prepare many chats for training, in `llm` and in TRL. Each runs alone."""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

from benchmarks.timing import in_new_process, peak_megabytes, table


def prepare(contender, file, model):
    import datasets
    import transformers
    import trl

    from samplewise.cli.main import main

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer, loaded = trl.SFTTrainer, transformers.AutoModelForCausalLM.from_pretrained(model)
        before, started = peak_megabytes(), time.perf_counter()
        if contender == "TRL":
            rows = datasets.load_dataset("json", data_files=str(file), split="train", cache_dir=folder)
            trainer(loaded, trl.SFTConfig(folder, use_cpu=True, bf16=False, report_to=[]), train_dataset=rows)
        else:
            assert not main(["train", "llm", "--model", model, "--data", str(file), "--cache", folder, "--dry-run"])
    return f"{time.perf_counter() - started:.1f} s, {peak_megabytes() - before:.0f} MB more"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/gsm8k"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 50_000])
    options, results = parser.parse_args(), []
    problems = [json.loads(line) for line in (options.data / "train.jsonl").read_text().splitlines()]
    for count in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            with (file := Path(folder, "chats.jsonl")).open("w") as lines:
                for number in range(count):
                    problem = problems[number % len(problems)]
                    prompt = [{"role": "user", "content": f"{number}. {problem['question']}"}]
                    answer = [{"role": "assistant", "content": problem["answer"]}]
                    print(json.dumps({"prompt": prompt, "completion": answer}), file=lines)
            results.append([count, *(in_new_process(prepare, each, file, options.model) for each in ("ours", "TRL"))])
    table("Preparing chats", ["Rows", "samplewise", "TRL"], results)


if __name__ == "__main__":
    main()
