"""Transcribing with a trained run, and the baselines that it is scored beside."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import samplewise as sw
from samplewise.formats import paths
from samplewise.formats.bad_items import BadItems
from samplewise.formats.packed import plain_suffix
from samplewise.formats.speech import audio, transcripts
from samplewise.formats.speech.transcripts import Spoken
from samplewise.formats.tables import rows
from samplewise.recipes._shared.baselines import Scores
from samplewise.recipes.transcribe.baseline import nearest_transcripts
from samplewise.recipes.transcribe.parts import Parts, fingerprint
from samplewise.recipes.transcribe.settings import Settings
from samplewise.recipes.transcribe.text import word_errors
from samplewise.recipes.transcribe.transcriber import Transcriber


def training_of(run: sw.Run[Settings]) -> list[Spoken]:
    """Return the utterances that the run was trained on, or none if `--data` names others."""
    with suppress(sw.UserError):  # other data need not have the speakers that the run holds out
        if fingerprint(training := Parts(run)["train"]) == run.facts["utterances"]:
            return training
    return []


def copying_scores(recordings: Sequence[audio.Audio], truths: Sequence[str], run: sw.Run[Settings]) -> Scores | None:
    if not (training := training_of(run)):
        return None
    [(word, _)] = Counter(word for each in training for word in each.text.split()).most_common(1)
    nearest = nearest_transcripts(training, recordings, run.facts["sample_rate"])
    return {
        "the commonest word": word_scores([word] * len(truths), truths),
        "the nearest training utterances": word_scores(nearest, truths),
    }


def untuned_scores(
    run: sw.Run[Settings], transcriber: Transcriber, recordings: Sequence[audio.Audio], truths: Sequence[str]
) -> Scores:
    if not run.settings.backbone or (untuned := transcriber.recogniser.untuned(run)) is None:
        return {}
    name, count = "the backbone before fine-tuning", len(recordings)
    if (most := transcriber.recogniser.affordable_untuned([each.seconds for each in recordings])) < count:
        worded = [number for number, truth in enumerate(truths) if truth]
        chosen = worded[:: -(-len(worded) // most)]
        recordings, truths = [recordings[each] for each in chosen], [truths[each] for each in chosen]
        name += f", on {len(chosen):,} of the {count:,} utterances"
    texts = replace(transcriber, recogniser=untuned, autocast=run.autocast)(recordings)
    return {name: word_scores((searched for searched, _ in texts), truths)}


def word_scores(guesses: Iterable[str], truths: Sequence[str]) -> dict[str, float]:
    return {"word_error": error_rate(*word_errors(guesses, truths))}


def word_error_interval(guesses: Sequence[str], spoken: Sequence[Spoken]) -> dict[str, float]:
    errors, words = zip(
        *(word_errors([guess], [each.text]) for guess, each in zip(guesses, spoken, strict=True)), strict=True
    )
    return sw.interval("word_error", errors, words, groups=[each.group for each in spoken])


def read_inputs(inputs: Sequence[str]) -> list[Spoken]:
    if not inputs:
        raise sw.UserError("there is no input; name audio files, folders of them, Kaldi data folders or tables")
    bad, spoken = BadItems("utterances"), []
    for path in map(paths.existing, inputs):
        listing = paths.child(path, "wav.scp") if path.is_dir() else None
        if listing or plain_suffix(path) in (".scp", *rows.SUFFIXES):
            spoken += transcripts.read_spoken(listing or path, bad, transcribed=False)
            continue
        for file in paths.expand([path], audio.SUFFIXES, "wav.scp and no audio files"):
            with bad.catching():
                spoken.append(Spoken(str(file), audio.open_audio(file)))
    bad.settle(len(spoken) + bad.count)
    return spoken


def error_rate(errors: int, total: int) -> float:
    return errors / total
