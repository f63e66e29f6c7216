"""A denoising sentence autoencoder: it restores a sentence from the embedding of a corrupted copy."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.formats.bad_items import BadItems
from samplewise.formats.language.corpus import Corpus, find_parts, words
from samplewise.formats.language.lines import Line, text_lines
from samplewise.formats.language.vocabulary import Vocabulary
from samplewise.formats.paths import existing
from samplewise.recipes._shared.baselines import strongest
from samplewise.recipes._shared.columns import column_facts, text_column
from samplewise.recipes._shared.sentences.lines import (
    beside,
    encoded,
    short_enough,
    tell_unknown,
    with_text,
    without_long,
)
from samplewise.recipes._shared.sentences.outputs import check_text_name, write_rows
from samplewise.recipes._shared.sentences.parts import Parts
from samplewise.recipes._shared.sentences.rows import END, PAD, map_lines, previous_tokens
from samplewise.recipes._shared.usage import tokens_are
from samplewise.recipes.autoencoder import editor
from samplewise.recipes.autoencoder.editor import Editor, Edits
from samplewise.recipes.autoencoder.model import Autoencoder, FinalStateAutoencoder
from samplewise.recipes.autoencoder.noise import Noisy
from samplewise.recipes.autoencoder.retrieval import nearest, nearest_by_words, share_found
from samplewise.recipes.autoencoder.scores import copying_accuracy, word_error
from samplewise.recipes.autoencoder.settings import Facts, PredictOptions, Settings

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]


_SHOWN = 2


def objective(model: Autoencoder, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    corrupted, targets = batch
    states, _ = model.decode(model(corrupted), previous_tokens(targets))
    real = targets != PAD
    states, targets, table = states[real], targets[real], model.words.weight
    metrics = {"loss": model.softmax.losses(states, table, targets)}
    if not model.training:  # finding the likeliest word costs as much again as the loss
        metrics["token_accuracy"] = model.softmax.likeliest(states, table) == targets
    return metrics


def train(run: sw.Run[Settings]) -> None:
    settings, parts = run.settings, parts_of(run)
    parts.remember(**column_facts(run))
    if settings.vocab is None:
        vocabulary = settings.vocabulary_of(Counter(word for (line,) in parts["train"] for word in words(line.text)))
    else:
        vocabulary = Vocabulary.read(settings.vocab)
    run.remember(vocabulary=vocabulary.tokens)
    training, validation = noisy(run, parts["train"]), noisy(run, parts["validation"])
    parts.say_read(len(training), len(validation), len(vocabulary))

    model = build_model(run)
    run.fit(
        run.trainer(model, objective_for(settings), settings.learner(model)),
        loss_batches(run, training, for_training=True),
        until=settings.schedule,
        validation=loss_batches(run, validation),
        callbacks=[sw.Every(settings.sample_every, partial(show, validation, vocabulary))],
    )


def show(sentences: Noisy, vocabulary: Vocabulary, trainer: sw.Trainer) -> None:
    assert isinstance(trainer.model, Autoencoder | Editor)
    for index in np.random.randint(len(sentences), size=_SHOWN):
        corrupted, target = sentences[index]
        with trainer.evaluating():
            [output] = trainer.model.restore(torch.tensor(corrupted, device=trainer.device)[None])
        rows: dict[str, Iterable[int]] = {"input": corrupted[:-1], "target": target[:-1], "output": output}
        text = "\n".join(f"{name:6}  {' '.join(vocabulary.decode(row))}" for name, row in rows.items())
        trainer.log.text("restored", text)


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    test = noisy(run, parts_of(run).to_score())
    trainer, batches = run.evaluator(run.load(build_model(run)), objective_for(run.settings)), batches_of(run, test)
    queries, restored, corrupted = trainer.predict(
        batches, lambda model, batch: (vectors := model(batch[0]), model.restore(batch[0], vectors), batch[0].tolist())
    )
    inputs = [row[: row.index(END)] for row in corrupted]
    originals = [test.sentences[line][:-1].tolist() for line in range(len(test))]
    _, by_embedding = nearest(queries, embed(trainer, test.sentences))
    by_words = nearest_by_words(inputs, test.sentences, len(run.facts["vocabulary"]))
    forced = trainer.evaluate(loss_batches(run, test))
    copying = {"word_error": word_error(inputs, originals)["word_error"]}
    if "token_accuracy" in forced:
        copying["token_accuracy"] = copying_accuracy(inputs, originals)
    return forced | {
        **word_error(restored, originals),
        **strongest({"copying the corrupted input": copying}),
        "retrieval_accuracy": share_found(by_embedding[:, 0], test.sentences),
        "bag_of_words_retrieval_accuracy": share_found(by_words, test.sentences),
    }


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    array_file = options.out if options.out is not None and options.out.suffix.lower() == ".npy" else None
    if options.top < 1:
        raise sw.UserError(f"--top={options.top} lists nothing; give a whole number from 1 up")
    if array_file and options.nearest:
        raise sw.UserError(
            "--nearest writes a table, and a .npy file holds embeddings; give --out a name like near.tsv"
        )
    check_text_name(None if array_file else options.out)
    vocabulary, longest = Vocabulary(run.facts["vocabulary"]), options.max_length or run.settings.max_length
    lines = without_long(options.lines(run.settings.text_column), words, longest)
    given = with_text(lines)
    sentences = encoded(given, vocabulary, words)
    tell_unknown(given, vocabulary, words)
    trainer = run.evaluator(run.load(build_model(run)))
    if array_file:
        if len(given) < len(lines):
            print(f"blank lines get no row, so {len(lines):,} lines give {len(given):,} rows", file=sys.stderr)
        array_file.parent.mkdir(parents=True, exist_ok=True)
        embeddings = embed(trainer, sentences).numpy()
        with array_file.open("wb") as file:
            np.save(file, embeddings)
    elif options.nearest:
        bad, pool = BadItems("sentences"), existing(options.nearest)
        found = bad.settled(read_sentences([pool], bad, options.text_column or text_column(run)))
        others = [line for (line,) in short_enough(found, [words], longest, "sentences")]
        candidates = embed(trainer, encoded(others, vocabulary, words))
        rows = rows_of(given, others, *nearest(embed(trainer, sentences), candidates, options.top))
        write_rows(options.out, {"query": 0, "cosine": 4, "line": 0, "sentence": 0}, rows)
    else:
        outputs = map_lines(trainer, sentences, lambda model, rows: model.restore(rows))
        restored = ([" ".join(vocabulary.decode(row))] for row in outputs)
        write_rows(options.out, {"sentence": 0}, beside(lines, restored), header=False, inputs=lines)


def rows_of(queries: list[Line], others: list[Line], cosines: Tensor, indices: Tensor) -> Iterator[list[object]]:
    for query, its_cosines, its_indices in zip(queries, cosines.tolist(), indices.tolist(), strict=True):
        for cosine, index in zip(its_cosines, its_indices, strict=True):
            found = others[index]
            yield [" ".join(query.text.split()), cosine, found.number, " ".join(found.text.split())]


def export(run: sw.Run[Settings]) -> sw.Export:
    vocabulary = Vocabulary(run.facts["vocabulary"])
    sentences = torch.randint(END + 1, len(vocabulary), (2, 6))
    sentences[:, -1], sentences[1, -2] = END, PAD
    return sw.Export(
        run.load(build_model(run)),
        inputs={"words": sentences},
        outputs=["embeddings"],
        dynamic={"words": {0: "batch", 1: "time"}},
        documents={"vocabulary.txt": vocabulary.as_text()},
        instructions=(
            f"- {tokens_are('words')}\n"
            "- Each row of `words` is a sentence and then `<eos>`, padded on the right with 0.\n"
            "- Compare `embeddings` by their cosine."
        ),
    )


def build_model(run: sw.Run[Settings]) -> Autoencoder | Editor:
    settings, size = run.settings, len(run.facts["vocabulary"])
    if settings.model == "editor":
        return Editor(size, settings.width)
    kind = Autoencoder if settings.model == "sum" else FinalStateAutoencoder
    return kind(size, settings.width, settings.recurrent_width)


def objective_for(settings: Settings) -> Callable[..., Any]:
    return editor.objective if settings.model == "editor" else objective


def read_sentences(files: Sequence[Path], bad: BadItems, column: str | None) -> Iterator[tuple[Line]]:
    return zip(text_lines(files, bad, column=column))


def parts_of(run: sw.Run[Settings]) -> Parts[Path, tuple[Line]]:
    return Parts(run, find_parts(run.settings.data), partial(read_sentences, column=text_column(run)), "sentences")


def noisy(run: sw.Run[Settings], part: Iterable[tuple[Line]]) -> Noisy:
    lines = (line for (line,) in short_enough(part, [words], run.settings.max_length, "sentences"))
    return Noisy(encoded(lines, Vocabulary(run.facts["vocabulary"]), words), run.settings.omit, run.settings.swap)


def batches_of(run: sw.Run[Settings], data: Noisy | Edits) -> sw.Batches:
    return run.batches(data, lengths=data.sentences.lengths, collate=sw.pad(PAD))


def loss_batches(run: sw.Run[Settings], data: Noisy, *, for_training: bool = False) -> sw.Batches:
    is_editor = run.settings.model == "editor"
    return batches_of(run, Edits(data.sentences, data.omit, data.swap, for_training) if is_editor else data)


def embed(trainer: sw.Trainer, sentences: Corpus) -> Tensor:
    embeddings: Tensor = map_lines(trainer, sentences, lambda model, rows: model(rows).float())
    return embeddings
