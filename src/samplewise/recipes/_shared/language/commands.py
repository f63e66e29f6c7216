"""`predict` and `export`, and what `--dry-run` shows."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import samplewise as sw
from samplewise.formats.bad_items import BadItems
from samplewise.formats.language.lines import WHOLE_LINES
from samplewise.formats.tables.predictions import Given, write_predictions
from samplewise.formats.tables.rows import flat
from samplewise.formats.tables.writing import names_a_table
from samplewise.integrations import huggingface
from samplewise.integrations.huggingface import Chat, Encoded, Encoder
from samplewise.recipes._shared.language.loading import PLAIN_CHAT, load_config, load_encoder
from samplewise.recipes._shared.language.model import starting_model
from samplewise.recipes._shared.language.prompts import CHAT_COLUMNS, QUESTION_COLUMNS, prompt_of
from samplewise.recipes._shared.language.rows import Row, at, has_rows, read_rows, values_of
from samplewise.recipes._shared.text.prediction import GenerationOptions

_ANSWERS_AT_ONCE, _EXAMPLES_SHOWN, _TOKENS_SHOWN = 16, 3, 2000
_PROMPT_COLUMNS = ("prompt", *CHAT_COLUMNS, *QUESTION_COLUMNS, "problem", "text")


@dataclass(frozen=True)
class PredictOptions(GenerationOptions):
    """Continue each prompt or, if the run was trained on chats, answer it."""

    inputs_are = "Prompts, text files that each hold one, tables with one a row, or - for standard input."

    text_column: str | None = None
    """A table's column of prompts, by its header. By default, one with a usual name, such as prompt or messages."""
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


class _Asked(NamedTuple):
    given: Given
    prompt: str | Chat


def predict(run: sw.Run[Any], options: PredictOptions) -> None:
    is_chat = (run.facts["chats"] or options.system is not None) and not options.plain
    asked = [*_asked(options, is_chat=is_chat)]
    config, encoder = opened(run)
    model = run.load(starting_model(run, config, encoder, initialises=False, in_pieces=False))
    as_table = any(_is_table(each, options) for each in options.inputs) or (options.out and names_a_table(options.out))
    texts = _generated(run, model, encoder, [each.prompt for each in asked], options, echoes=not as_table)
    if as_table:
        given = (each.given for each in asked for _ in range(options.count))
        write_predictions(options.out, ["answer"], zip(given, zip(texts), strict=True), printed_header=True)
    else:
        options.write(["\n\n".join(texts)])


def _is_table(argument: str, options: PredictOptions) -> bool:
    # `Path.is_file` would raise for a prompt that is too long to be a name.
    return options.text_column != WHOLE_LINES and os.path.isfile(argument) and has_rows(Path(argument))  # noqa: PTH113


def _asked(options: PredictOptions, *, is_chat: bool) -> Iterator[_Asked]:
    layouts = [(name,) for name in ([options.text_column] if options.text_column else _PROMPT_COLUMNS)]

    def of_row(row: Row, name: str) -> _Asked:
        values = {key.lower(): value for key, value in row.items()}
        prompt = prompt_of(name, values, is_chat=is_chat)
        values |= {} if options.system is None else {"system": options.system}
        cells = [
            (key, json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list) else cell)
            for key, cell in flat(row).items()
        ]
        if isinstance(prompt, str):
            return _Asked(cells, prompt)
        chat = Chat.of(prompt, row=values)
        # A chat that has its last answer already is answered again.
        is_answered = chat.messages and chat.messages[-1]["role"] == "assistant"
        return _Asked(cells, Chat.of(prompt[:-1], row=values) if is_answered else chat)

    for argument in options.inputs:
        if not _is_table(argument, options):
            yield of_row({"prompt": "\n".join(replace(options, inputs=[argument]).input_lines()[0])}, "prompt")
            continue
        bad, rows = BadItems("rows"), []
        for place, row in read_rows(Path(argument), layouts, bad):
            with at(place, bad):
                rows.append(of_row(row, values_of(row, layouts, flag="--text-column")[0][0]))
        bad.settle(len(rows) + bad.count)
        if not rows:
            raise sw.UserError(f"{argument} holds no rows; check the path")
        yield from rows
    if options.prompt is not None or not options.inputs:
        yield of_row({"prompt": "\n".join(options.prompt_lines())}, "prompt")


def _generated(
    run: sw.Run[Any], model: Any, encoder: Encoder, asked: list[str | Chat], options: PredictOptions, *, echoes: bool
) -> Iterator[str]:
    """Yield `count` texts for each prompt. With `echoes`, a text that is continued comes before what is added."""
    stops, size = stops_of(run, encoder), max(1, _ANSWERS_AT_ONCE // options.count)
    prompts = [encoder.prompt(each) for each in asked]
    drawing = {"max_new_tokens": options.length, "temperature": options.temperature, "top_k": options.top_k}
    for start in range(0, len(prompts), size):
        some = prompts[start : start + size]
        groups = huggingface.sample(model, some, options.count, stop=stops, seeds=[options.seed] * len(some), **drawing)  # type: ignore[arg-type]
        for number, answers in enumerate(groups, start):
            is_chat = isinstance(asked[number], Chat)
            for answer in answers:
                kept = prompts[number] * (echoes and not is_chat) + answer[: len(answer) - (answer[-1] in stops)]
                text = encoder.tokenizer.decode(kept, skip_special_tokens=True)
                yield text.strip() if is_chat else text


def export(run: sw.Run[Any]) -> sw.ExportFolder:
    settings, (config, encoder) = run.settings, opened(run)
    model = starting_model(run, config, encoder, initialises=False, is_wide=True)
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
