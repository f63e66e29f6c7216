"""What `predict` reads, and how its scores are written."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

import samplewise as sw
from samplewise.errors import warn
from samplewise.formats import paths
from samplewise.formats.bad_items import BadItems
from samplewise.formats.speech import audio, htk, speech_outputs
from samplewise.formats.speech.computed_features import compute_features
from samplewise.formats.speech.speech_corpus import Corpus, is_kaldi
from samplewise.formats.speech.speech_layout import PartFiles, files_around, find_parts, has_lists, is_audio
from samplewise.formats.speech.speech_utterance import Utterance
from samplewise.recipes._shared.speech.batches import Batch, Utterances, runs_of
from samplewise.recipes._shared.speech.extraction import corpus_settings, extractor_of
from samplewise.recipes._shared.speech.parts import held_out_part, part_files

_FRAMES_IN_MEMORY = 16_384
_FRAMES_AT_ONCE = 2048


@dataclass(frozen=True)
class OutputOptions(sw.StandardPredictOptions):
    inputs_are = "Audio, a Kaldi data folder, scp or archive, or HTK lists or files. By default, the test split."

    format: Literal["kaldi", "htk"] | None = None
    """A Kaldi archive with its scp, or an HTK file per utterance. By default Kaldi for a .ark, or else as the input."""
    feature_config: Path | None = None
    """For audio, if the run was trained on stored features: the options that Kaldi computed those with."""


class Inputs:
    """The utterances that `predict` was given, or else the run's test split."""

    def __init__(self, run: sw.Run[Any], options: OutputOptions, *, by_speaker: bool = False) -> None:
        self.run = run
        self.options = options
        self.corpora = [_with_frames(corpus) for corpus in _corpora(options, run)]
        if by_speaker:
            self.corpora = [corpus.normalised_by_speaker() for corpus in self.corpora]
        sources: dict[str, Path] = {}
        for corpus in self.corpora:
            for each in corpus.utterances:
                if each.name in sources:
                    raise sw.UserError(
                        f"the utterance {each.name!r} is in both {sources[each.name]} and {corpus.files.features}; "
                        "predict on them one at a time"
                    )
                sources[each.name] = corpus.files.features
        matrices = {each.matrix.path for corpus in self.corpora for each in corpus.utterances}
        self.files = {path.resolve() for path in {*matrices, *sources.values()}}

    def results(self, function: Callable[[Batch], Sequence[Tensor]]) -> Iterator[tuple[Utterance, list[np.ndarray]]]:
        """Yield each utterance, in order, with its row of each tensor that `function` returns for a padded batch.

        A run of utterances is sorted by length, which saves padding. The scores of a whole corpus are never in memory.
        """
        for corpus in self.corpora:
            dataset = Utterances(corpus, self.run.settings.context)
            for numbers in runs_of(dataset.lengths, _FRAMES_IN_MEMORY):
                rows: dict[int, list[np.ndarray]] = {}
                for chosen in _of_like_length(numbers, dataset.lengths):
                    batch = Batch(*(tensor.to(self.run.device) for tensor in dataset.get_batch(chosen)))
                    outputs = [each.cpu().numpy() for each in function(batch)]
                    rows |= {number: [each[row] for each in outputs] for row, number in enumerate(chosen.tolist())}
                yield from ((corpus.utterances[number], rows[number]) for number in numbers.tolist())

    def writer(self, out: Path, name: str) -> AbstractContextManager[speech_outputs.Write]:
        """Write to `out` if it is a .ark, or else under `name` in that folder."""
        if out.suffix.lower() == ".ark":
            if self.options.format == "htk":
                raise sw.UserError(f"--format htk writes a file per utterance; give --out a folder, not {out}")
            return speech_outputs.kaldi_archive(out, self.files)
        paths.check_folder_name(out, "the scores, or a name that ends in .ark")
        files = self.corpora[0].files
        if self.options.format == "kaldi" or (
            not self.options.format and (files.extractor or is_kaldi(files.features))
        ):
            return speech_outputs.kaldi_archive(out / f"{name}.ark", self.files)
        return speech_outputs.htk_folder(out, name, self.files)


def state_scores(logits: Tensor, output: str, state_counts: Sequence[int]) -> Tensor:
    """Return "log-posteriors", or "log-likelihoods": those less the log of each state's share in training."""
    scores = logits.float().log_softmax(-1)
    if output == "log-posteriors":
        return scores
    counts = torch.tensor(state_counts, dtype=torch.float64)
    # Dividing by a prior near 0 would make a state that training never saw win everywhere.
    return scores - torch.where(counts > 0, counts / counts.sum(), 1).log().to(scores)


def _of_like_length(numbers: np.ndarray, lengths: np.ndarray) -> Iterator[np.ndarray]:
    """Yield batches of at most `_FRAMES_AT_ONCE` with their padding, or of one utterance."""
    rest = numbers[np.argsort(-lengths[numbers], kind="stable")]
    while len(rest):
        chosen, rest = np.split(rest, [max(1, _FRAMES_AT_ONCE // lengths[rest[0]])])
        yield chosen


def _corpora(options: OutputOptions, run: sw.Run[Any]) -> Iterator[Corpus]:
    settings, columns = corpus_settings(run), run.facts["columns"]

    def opened(files: PartFiles) -> Corpus:
        extractor = extractor_of(run, files.features, options.feature_config) if files.lists_audio else None
        return Corpus.open(files._replace(extractor=extractor), columns)

    if not options.inputs:
        if settings.test_speakers and not settings.test_features:
            yield held_out_part(run)
        elif test := part_files(settings, "test"):
            yield opened(test)
        else:
            raise sw.UserError(
                "there is no input; name audio, a Kaldi data folder, scp or archive, or HTK lists or files"
            )
    loose: list[tuple[str, Path]] = []
    for path in map(paths.existing, options.inputs):
        if path.is_dir() and not has_lists(path):
            has_features = any(file.suffix.lower() in htk.SUFFIXES for file in paths.files_under(path))
            suffixes = htk.SUFFIXES if has_features else audio.SUFFIXES
            found = paths.expand([path], suffixes, "scp, no HTK feature files and no audio")
            loose += [(htk.name_of(str(file.relative_to(path))), file) for file in found]
        elif path.is_file() and path.suffix.lower() != ".scp" and (is_audio(path) or not is_kaldi(path)):
            loose.append((path.stem, path))
        else:
            prefer_audio = settings.compute is not None
            listing = find_parts(path, prefer_audio=prefer_audio).get("test", path)
            files = files_around(listing, settings.data, prefer_audio=prefer_audio)
            yield opened(files._replace(utt2spk=files.utt2spk + settings.utt2spk))
    if loose:
        yield _single_files(loose, run, options)


def _single_files(named: Sequence[tuple[str, Path]], run: sw.Run[Any], options: OutputOptions) -> Corpus:
    """Open HTK feature files and audio files, each of which is one utterance."""
    bad, files = BadItems("files"), PartFiles(named[0][1], utt2spk=run.settings.utt2spk)
    utterances, recordings = [], []
    for name, path in named:
        with bad.catching():
            if is_audio(path):
                recordings.append((name, audio.open_audio(path)))
            else:
                utterances.append(htk.open_features(path).utterance(name))
    if recordings:
        extractor = extractor_of(run, recordings[0][1].path, options.feature_config)
        files = files._replace(extractor=extractor)
        utterances += compute_features(recordings, extractor, bad)
    return Corpus.indexed(files, utterances, run.facts["columns"], bad).settled(bad)


def _with_frames(corpus: Corpus) -> Corpus:
    empty = [each.name for each in corpus.utterances if not each.frames]
    if empty:
        warn(f"{corpus.files.features}: {len(empty):,} utterances with no frames, such as {empty[0]!r}, are left out")
    return corpus.subset([number for number, each in enumerate(corpus.utterances) if each.frames])
