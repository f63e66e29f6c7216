from tests.recipes.tiny.llm import ANIMALS, save_model, write_rows


def pairs(count):
    sounds = list(ANIMALS.items())
    for number in range(count):
        (animal, right), (_, wrong) = sounds[number % 5], sounds[(number + 1 + number // 5 % 4) % 5]
        question = [{"role": "user", "content": f"{number} the {animal} says?"}]
        yield {"prompt": question, "chosen": right, "rejected": f"the {wrong}"}


def make(folder):
    data, model = write_rows(folder / "pairs.jsonl", pairs(40)), save_model(folder / "model")
    return ["--data", data, "--model", model, "--lora", 2, "--batch", 4, "--lr", 0.01], ["the cat says?", "--length", 5]
