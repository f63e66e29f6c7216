from tests.recipes.tiny.llm import ANIMALS, save_model, write_rows

REWARDS = """
def vowels(completions, **_):
    return [sum(map(each[0]["content"].count, "aeiou")) for each in completions]
"""


def prompts(count):
    for number, (animal, sound) in zip(range(count), [*ANIMALS.items()] * count, strict=False):
        yield {"prompt": [{"role": "user", "content": f"{number} the {animal} says?"}], "answer": sound}


def make(folder):
    data, model = write_rows(folder / "prompts.jsonl", prompts(40)), save_model(folder / "model")
    (folder / "rewards.py").write_text(REWARDS)
    sizes = ["--lora", 2, "--batch", 4, "--group", 3, "--max-new-tokens", 4, "--lr", 0.01]
    flags = ["--data", data, "--model", model, "--reward", f"{folder}/rewards.py:vowels", *sizes]
    return flags, ["the cat says?", "--length", 5]
