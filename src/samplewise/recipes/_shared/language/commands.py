"""`predict` and `export`, and what `--dry-run` shows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import samplewise as sw
from samplewise.integrations import huggingface
from samplewise.integrations.huggingface import Chat, Encoded, Encoder
from samplewise.recipes._shared.language.loading import PLAIN_CHAT, load_config, load_encoder
from samplewise.recipes._shared.language.model import starting_model
from samplewise.recipes._shared.text.prediction import GenerationOptions

_ANSWERS_AT_ONCE, _EXAMPLES_SHOWN, _TOKENS_SHOWN = 16, 3, 2000


@dataclass(frozen=True)
class PredictOptions(GenerationOptions):
    """Continue each prompt or, if the run was trained on chats, answer it."""

    inputs_are = "Prompts, text files that each hold one, or - for standard input."

    length: int = 200
    """The most tokens to generate."""
    system: str | None = None
    """A system message, to put before each prompt in a chat."""
    plain: bool = False
    """Continue the prompts as plain text, although the run was trained on chats."""


def opened(run: sw.Run[Any]) -> tuple[Any, Encoder]:
    """Return the config of the run's model, and its encoder."""
    config = load_config(run.settings.model, run.settings.revision)
    return config, load_encoder(run, config)


def stops_of(run: sw.Run[Any], encoder: Encoder) -> set[int]:
    return {*encoder.ends, *run.facts["stops"]}


def predict(run: sw.Run[Any], options: PredictOptions) -> None:
    prompts = ["\n".join(lines) for lines in options.input_lines()]
    if options.prompt is not None or not prompts:
        prompts.append("\n".join(options.prompt_lines()))
    config, encoder = opened(run)
    model = run.load(starting_model(run, config, encoder, initialises=False, in_pieces=False))
    options.write(["\n\n".join(_generated(run, model, encoder, prompts, options))])


def _generated(
    run: sw.Run[Any], model: Any, encoder: Encoder, texts: list[str], options: PredictOptions
) -> Iterator[str]:
    """Yield `count` texts for each prompt: the answers in a chat, and otherwise the prompt with what is added."""
    is_chat = (run.facts["chats"] or options.system is not None) and not options.plain
    row, stops, size = {"system": options.system}, stops_of(run, encoder), max(1, _ANSWERS_AT_ONCE // options.count)
    prompts = [
        encoder.prompt(Chat.of([{"role": "user", "content": text}], row=row) if is_chat else text) for text in texts
    ]
    drawing = {"max_new_tokens": options.length, "temperature": options.temperature, "top_k": options.top_k}
    for start in range(0, len(prompts), size):
        some = prompts[start : start + size]
        groups = huggingface.sample(model, some, options.count, stop=stops, seeds=[options.seed] * len(some), **drawing)  # type: ignore[arg-type]
        for prompt, answers in zip(some, groups, strict=True):
            for answer in answers:
                kept = answer[: len(answer) - (answer[-1] in stops)]
                text = encoder.tokenizer.decode(kept if is_chat else prompt + kept, skip_special_tokens=True)
                yield text.strip() if is_chat else text


def export(run: sw.Run[Any]) -> sw.ExportFolder:
    settings, (config, encoder) = run.settings, opened(run)
    model = starting_model(run, config, encoder, initialises=False)
    start = huggingface.StartingPoint.of(model, settings.model, settings.revision, config.dtype)
    run.load(model)
    if encoder.tokenizer.chat_template == PLAIN_CHAT and not run.facts["chats"]:
        encoder.tokenizer.chat_template = None
    how = f"LoRA adapters of rank {settings.lora}, which are merged in" if settings.lora else "all of its weights"
    about = (
        f"# A model trained from {Path(settings.model).name}\n\n"
        f"samplewise's `{type(settings).__module__.split('.')[2]}` recipe trained {how}, with a peak learning rate of "
        f"{settings.peak_rate():g}, batches of {settings.batch} and the seed {settings.seed}.\n\n"
        '```python\nfrom transformers import pipeline\n\ngenerate = pipeline("text-generation", "THIS_FOLDER")\n```'
    )

    def write(folder: Path) -> None:
        huggingface.export(model, encoder.tokenizer, folder, start, stops=stops_of(run, encoder), about=about)

    return sw.ExportFolder(write)


def show(encoder: Encoder, examples: Iterable[Encoded]) -> None:
    """Print the first examples as the model gets them."""
    for number, (tokens, is_scored) in enumerate(islice(examples, _EXAMPLES_SHOWN), 1):
        print(f"--- example {number}: {len(tokens):,} tokens, {is_scored.sum():,} trained, between [[ and ]]")
        text, start = "", 0
        for scored, run in groupby(is_scored[:_TOKENS_SHOWN]):
            piece = encoder.tokenizer.decode(tokens[start : (start := start + len([*run]))])
            text += f"[[{piece}]]" if scored else piece
        print("".join(each if each.isprintable() or each in "\n\t" else ascii(each)[1:-1] for each in text))
