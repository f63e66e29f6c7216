"""An encoder-decoder Transformer that turns one line into another."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import samplewise as sw
from samplewise.formats.language.corpus import words
from samplewise.formats.language.lines import Line
from samplewise.formats.language.vocabulary import Vocabulary
from samplewise.recipes._shared.baselines import Scores, fitted_to_training, strongest
from samplewise.recipes._shared.dropout import with_fast_dropout
from samplewise.recipes._shared.sentences.lines import beside, encoded, tell_unknown, with_text, without_long
from samplewise.recipes._shared.sentences.outputs import check_text_name, write_rows
from samplewise.recipes._shared.sentences.rows import END, PAD, map_lines, previous_tokens
from samplewise.recipes._shared.softmax import output_choice
from samplewise.recipes._shared.usage import tokens_are
from samplewise.recipes.transformer import backbone
from samplewise.recipes.transformer.backbone import Backbone
from samplewise.recipes.transformer.memory import recalled
from samplewise.recipes.transformer.model import Transformer
from samplewise.recipes.transformer.scores import (
    TranslationScores,
    error_intervals,
    error_rates,
    forced_scores,
)
from samplewise.recipes.transformer.search import Hypothesis, beam_search
from samplewise.recipes.transformer.settings import Facts, PredictOptions, Settings
from samplewise.recipes.transformer.text import Examples, Tokenizer, Translation, characters, learn_vocabulary, parts_of

__all__ = ["Facts", "PredictOptions", "Settings", "evaluate", "export", "predict", "train"]


_OUTPUT_MARGIN = 10
_HOW_TO_JOIN = {
    "words": "Join them with spaces.",
    "characters": "Join them, and turn each `<U+0020>` into a space.",
    "subwords": "Join the pieces, and turn each ▁ into a space.",
}


def objective(model: Transformer, batch: tuple[Tensor, Tensor], *, smoothing: float) -> dict[str, Any]:
    (states, targets), table = model.forced(*batch), model.embedding.weight
    choice = output_choice(states, table, None, targets)
    return forced_scores(choice, (states * table.mean(0)).sum(1), targets != PAD, smoothing)


def train(run: sw.Run[Settings]) -> None:
    settings, parts, pretrained = run.settings, parts_of(run), backbone_of(run, run.settings)
    parts.remember()
    if pretrained:
        run.remember(backbone=pretrained.checksum)
        training: Examples = pretrained.examples(parts["train"])
        validation: Examples = pretrained.examples(parts["validation"])
        model, tokens = pretrained.model.train(), len(pretrained.tokenizer)
    else:
        vocabulary = Vocabulary.read(settings.vocab) if settings.vocab else learn_vocabulary(parts["train"], settings)
        tokenizer = Tokenizer(vocabulary, settings)
        training, validation = tokenizer.examples(parts["train"]), tokenizer.examples(parts["validation"])
        growth = float((training.targets.lengths / training.sources.lengths).max())
        run.remember(vocabulary=vocabulary.tokens, growth=growth)
        model, tokens = with_fast_dropout(build_model(run), run), len(vocabulary)
    parts.say_read(len(training), len(validation), tokens)

    run.fit(
        run.trainer(model, objective_for(settings), settings.learner(model)),
        batches_of(run, training),
        until=settings.schedule,
        validation=batches_of(run, validation),
        best="token_accuracy",
    )


def evaluate(run: sw.Run[Settings]) -> dict[str, float]:
    """Decode each source once. All the rows that share it are its references."""
    settings = run.settings
    coder = backbone_of(run, settings) or Tokenizer(Vocabulary(run.facts["vocabulary"]), settings)
    pairs = list(coder.short_enough(parts_of(run).to_score()))
    sources = {characters(source.text): source for source, _ in pairs}
    references: dict[str, list[str]] = {text: [] for text in sources}
    for source, target in pairs:
        references[characters(source.text)].append(target.text)
    accepted, unit = list(references.values()), characters if settings.tokens == "characters" else words
    overlap = TranslationScores(accepted)

    def score(outputs: Sequence[str]) -> dict[str, float]:
        return error_rates(outputs, accepted, unit) | overlap.of(outputs)

    def memory_scores(trained: sw.Run[Settings]) -> Scores | None:
        if not (parts := parts_of(trained)).are_as_trained():
            return None
        split = characters if settings.units[0] == "characters" else words
        return {"the target of the nearest training source": score(recalled(parts["train"], list(sources), split))}

    rivals = {"copying the source": score(list(sources)), **fitted_to_training(run, memory_scores)}
    lines = list(sources.values())
    if isinstance(coder, Backbone):
        rivals["the backbone before fine-tuning"] = score([each.text for each in coder.translate(lines)])
    model = trained_model(run, coder)
    forced = run.evaluator(model, objective_for(settings)).evaluate(batches_of(run, coder.examples(pairs)))
    outputs = [each.text for each in translations(run, model, coder, lines)]
    return (
        error_rates(outputs, accepted, unit)
        | error_intervals(outputs, accepted, unit)
        | overlap.with_intervals(outputs)
        | forced
        | strongest(rivals, lower=["token_error", "sequence_error"])
    )


def predict(run: sw.Run[Settings], options: PredictOptions) -> None:
    given: dict[str, Any] = {
        name: getattr(options, name) for name in ("beam", "length_penalty", "max_length", "backbone")
    }
    settings = replace(
        run.settings,
        **{name: value for name, value in given.items() if value is not None},
    )
    check_text_name(options.out)
    coder = backbone_of(run, settings) or Tokenizer(Vocabulary(run.facts["vocabulary"]), settings)
    lines = without_long(
        options.lines(settings.sides[0] if settings.sides else None), coder.split_source, settings.max_length
    )
    sources = with_text(lines)
    found = translations(run, trained_model(run, coder), coder, sources, scored=options.scores)
    if isinstance(coder, Tokenizer):
        tell_unknown(sources, coder.vocabulary, coder.split_source)
    if stopped := [line for line, each in zip(sources, found, strict=True) if not each.ended]:
        print(
            f"{stopped[0].file}, line {stopped[0].number}: the model did not end its output, "
            f"which was stopped at its limit ({len(stopped):,} in all)",
            file=sys.stderr,
        )
    columns = {"output": 0} | ({"score": 4} if options.scores else {})
    rows = ([each.text, each.score][: len(columns)] for each in found)
    write_rows(options.out, columns, beside(lines, rows, len(columns)), header=False, inputs=lines)


def export(run: sw.Run[Settings]) -> sw.Export | sw.ExportFolder:
    if pretrained := backbone_of(run, run.settings):
        run.load(pretrained.model)
        return sw.ExportFolder(pretrained.save)
    vocabulary = Vocabulary(run.facts["vocabulary"])
    sources, targets = torch.randint(END + 1, len(vocabulary), (2, 6)), torch.randint(END + 1, len(vocabulary), (2, 5))
    sources[0, -1], sources[1, -3:] = END, torch.tensor([END, PAD, END])
    return sw.Export(
        run.load(build_model(run)),
        inputs={"source": sources, "prefix": previous_tokens(targets)},
        outputs=["logits"],
        dynamic={"source": {0: "batch", 1: "source_time"}, "prefix": {0: "batch", 1: "time"}},
        documents={"vocabulary.txt": vocabulary.as_text()},
        instructions=(
            f"- {tokens_are(run.settings.units[0])}\n"
            "- `source` ends with `<eos>`, and `prefix` is `<bos>` and the output so far. Pad both on the right "
            "with 0.\n"
            f"- `logits` scores the token after each of `prefix`. The output is in {run.settings.tokens}, and "
            f"ends at `<eos>`. {_HOW_TO_JOIN[run.settings.tokens]}\n"
            "- Taking the likeliest token each time, but never `<pad>` or `<bos>`, is `samplewise predict --beam 1`."
        ),
    )


def build_model(run: sw.Run[Settings]) -> Transformer:
    settings = run.settings
    layers = settings.encoder_layers, settings.decoder_layers
    tokens = len(run.facts["vocabulary"])
    return Transformer(tokens, settings.width, settings.heads, settings.feed_forward, layers, settings.dropout)


def backbone_of(run: sw.Run[Settings], settings: Settings) -> Backbone | None:
    if not settings.backbone and "backbone" in run.facts:
        raise sw.UserError(f"{run.folder} started from a pretrained model; name it with --backbone")
    return Backbone(run, settings) if settings.backbone else None


def trained_model(run: sw.Run[Settings], coder: Backbone | Tokenizer) -> nn.Module:
    model: nn.Module = coder.model if isinstance(coder, Backbone) else build_model(run)
    return run.load(model)


def objective_for(settings: Settings) -> Callable[..., dict[str, Any]]:
    return partial(backbone.objective if settings.backbone else objective, smoothing=settings.label_smoothing)


def translations(
    run: sw.Run[Settings], model: nn.Module, coder: Backbone | Tokenizer, lines: Sequence[Line], *, scored: bool = False
) -> list[Translation]:
    if isinstance(coder, Backbone):
        return coder.translate(lines, scored=scored)
    found = translate(run, run.evaluator(model), coder, lines)
    return [Translation(coder.text(each.tokens), each.score, each.ended) for each in found]


def batches_of(run: sw.Run[Settings], examples: Examples) -> sw.Batches:
    return run.batches(examples, lengths=examples.lengths, total_length=run.settings.batch_tokens)


def translate(
    run: sw.Run[Settings], trainer: sw.Trainer, tokenizer: Tokenizer, lines: Sequence[Line]
) -> list[Hypothesis]:
    """An output may outgrow its source by as much as any training pair's did, and a little more."""
    settings = tokenizer.settings

    def search(model: Transformer, sources: Tensor) -> list[Hypothesis]:
        limits = [
            min(math.ceil(length * run.facts["growth"]) + _OUTPUT_MARGIN, settings.max_length)
            for length in (sources != PAD).sum(1).tolist()
        ]
        return beam_search(model, sources, limits, beam=settings.beam, length_penalty=settings.length_penalty)

    corpus = encoded(lines, tokenizer.vocabulary, tokenizer.split_source)
    found: list[Hypothesis] = map_lines(trainer, corpus, search, beam=settings.beam)
    return found
