"""From a recipe's settings to its training, validation and test splits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

import samplewise as sw
from samplewise.errors import suggest
from samplewise.formats.speech import mlf
from samplewise.formats.speech.speech_corpus import Corpus
from samplewise.formats.speech.speech_layout import PartFiles, files_around, find_parts, find_state_list
from samplewise.formats.speech.speech_targets import States
from samplewise.formats.summary import counted, listed, note, say_read
from samplewise.recipes._shared.speech.extraction import choose_extractor, corpus_settings, extractor_of
from samplewise.recipes._shared.speech.settings import CorpusSettings
from samplewise.recipes._shared.splits import Pool, Rows, rule_of
from samplewise.runs.migrations import splits as earlier

MOST_UNLISTED_STATES = 200_000

Speakers = Literal["labels", "normalisation"] | None
"""What a recipe needs the utterances' speakers for."""


def part_files(settings: CorpusSettings, part: str) -> PartFiles | None:
    """Return the files of "train", "validation" or "test". Flags take the place of what --data holds."""
    features, targets = {
        "train": (settings.features, settings.targets),
        "validation": (settings.validation_features, settings.validation_targets),
        "test": (settings.test_features, settings.test_targets),
    }[part]
    if features is None and settings.data is not None:
        found = find_parts(settings.data, prefer_audio=settings.compute is not None)
        features = found.get(part) or (None if part == "validation" else found.get("whole"))
    if features is None:
        return None
    files = files_around(features, settings.data, prefer_audio=settings.compute is not None)
    if not targets and len(settings.targets) == 1:
        # With --targets train/phones.ark or train.phones.mlf, the other parts need their files of that kind.
        [given], stem = settings.targets, settings.features.stem if settings.features else "train"
        is_kaldi_folder = files.features.stem == "feats" or files.lists_audio
        name = given.name if is_kaldi_folder else given.name.replace(stem, files.features.stem, 1)
        twin = files.features.with_name(name)
        targets = (twin,) if twin.is_file() and twin.resolve() != given.resolve() else ()
    # One MLF or one set of alignments may also cover all parts.
    return files._replace(
        targets=targets or files.targets or settings.targets, utt2spk=files.utt2spk + settings.utt2spk
    )


def training_parts(run: sw.Run[Any], speakers: Speakers = None) -> tuple[Corpus, Corpus]:
    """Return the training and validation splits, and have the run remember their columns and states."""
    settings = corpus_settings(run)
    files = _training_files(settings)
    states = _given_states(settings, files)
    if files.lists_audio:
        choose_extractor(run, files)
    elif settings.compute:
        raise sw.UserError(
            f"--compute needs audio, and {files.features} is not a wav.scp; give a Kaldi folder with one"
        )
    whole = _labelled(run, files, states, None, speakers)
    size = states.size or max(int(whole.targets(number).max()) for number in range(len(whole))) + 1
    if states.size is None and size > MOST_UNLISTED_STATES:
        raise sw.UserError(f"{files.targets[0]} has ids up to {size - 1:,}; if they are states, give --state-count")
    parts = _Parts(run, states._replace(size=size), whole.columns, speakers, {files: whole})
    if settings.test_speakers:  # a misspelt name must not show only after training
        parts.said_by("test")
    share = 0 if _has_own_validation(settings) else settings.validation_share
    if not share and not _has_own_validation(settings):
        share = 1 / len(whole)  # the best checkpoint has to be chosen on something
    parts.pool().cut(validation=min(share, 0.99), test=0)
    training, validation = parts.training(), parts.validation()
    run.remember(targets=sw.digest(training.targets(number).astype(np.int64) for number in range(len(training))))
    counts = np.zeros(size, np.int64)
    for number in range(len(training)):
        np.add.at(counts, training.targets(number), 1)
    run.remember(
        columns=whole.columns, states=states.names, state_counts=counts.tolist(), utterances=whole.fingerprint()
    )
    test, extractor = part_files(settings, "test"), whole.files.extractor
    tested = "none; name one in eval" if test is None or test.features == files.features else str(test.features)
    computed = f" of {extractor.kind} from audio at {extractor.rate:,} Hz" if extractor else ""
    scope = "by speaker, and then " * (speakers == "normalisation") + "over the training split"
    names = sorted(set(training.speakers())) if speakers == "labels" else []
    say_read(
        settings.data or files.features,
        {
            "train": _described(training),
            "validation": _described(validation) + ", held out" * (not part_files(settings, "validation")),
            "test": f"all of {listed(settings.test_speakers)}" if settings.test_speakers else tested,
            "features": f"{whole.columns} columns{computed}, standardised {scope}",
            "states": f"{size:,}" + (f": {listed(states.names, 6)}" if states.names else ", by their ids"),
            "speakers": f"{len(names):,}: {listed(names)}" if names else "",
        },
    )
    return training, validation


def scored_part(run: sw.Run[Any], speakers: Speakers = None) -> Corpus:
    """Return the split that `--split` names."""
    split = run.settings.split
    corpus = held_out_part(run, speakers) if split == "test" else stored_part(run, split, speakers)
    note(f"scoring {_described(corpus)}")
    return corpus


def scored_groups(settings: CorpusSettings, scored: Corpus) -> list[str] | None:
    """Where whole speakers are held out, the score is for new speakers, and each is one draw."""
    named = {"validation": settings.validation_speakers, "test": settings.test_speakers}.get(settings.split)
    return scored.speakers() if named or settings.group_by else None


def stored_part(run: sw.Run[Any], part: str, speakers: Speakers = None) -> Corpus:
    """Return "train" or "validation" as training divided them."""
    parts = _stored_parts(run, speakers)
    return parts.validation() if part == "validation" else parts.training()


@dataclass(frozen=True)
class _Parts:
    """Divides the lists among training, validation and the speakers who are held out. Each is read at most once."""

    run: sw.Run[Any]
    states: States
    columns: int
    speakers: Speakers
    opened: dict[PartFiles, Corpus]

    def training(self) -> Corpus:
        return self._rest().subset(self.pool().to_score("train").tolist())

    def pool(self) -> Pool:
        return _pool(self.run, self._rest(), self._open(_training_files(corpus_settings(self.run))))

    def _rest(self) -> Corpus:
        return self._without_held_out(_training_files(corpus_settings(self.run)))

    def validation(self) -> Corpus:
        settings = corpus_settings(self.run)
        if settings.validation_speakers:
            return self.said_by("validation")
        if own := part_files(settings, "validation"):
            return self._without_held_out(own)
        return self._rest().subset(self.pool().to_score("validation").tolist())

    def said_by(self, part: str) -> Corpus:
        """Return all that the speakers held out for a part say, in any list."""
        settings = corpus_settings(self.run)
        names: Sequence[str] = getattr(settings, f"{part}_speakers")
        lists = {
            files.features: files for each in ("test", "validation", "train") if (files := part_files(settings, each))
        }
        corpora = [self._open(files) for files in reversed(lists.values())]
        known = sorted({speaker for corpus in corpora for speaker in corpus.speakers()})
        if unknown := [name for name in names if name not in known]:
            raise sw.UserError(f"--{part}-speakers: there is no {unknown[0]!r}; {suggest(unknown[0], known):.300}")
        return Corpus.joined([corpus.divided(names)[1] for corpus in corpora])

    def _without_held_out(self, files: PartFiles) -> Corpus:
        held_out = (*self.run.settings.validation_speakers, *self.run.settings.test_speakers)
        rest = self._open(files).divided(held_out)[0] if held_out else self._open(files)
        if not len(rest):
            raise sw.UserError(f"all the speakers of {files.features} are held out; hold out fewer")
        return rest

    def _open(self, files: PartFiles) -> Corpus:
        if files not in self.opened:
            self.opened[files] = _labelled(self.run, files, self.states, self.columns, self.speakers)
        return self.opened[files]


def _stored_parts(run: sw.Run[Any], speakers: Speakers) -> _Parts:
    return _Parts(run, _stored_states(run), run.facts["columns"], speakers, {})


def held_out_part(run: sw.Run[Any], speakers: Speakers = None) -> Corpus:
    settings = corpus_settings(run)
    if settings.test_speakers and not settings.test_features:
        return _stored_parts(run, speakers).said_by("test")
    if {"data", "test_features"} & run.given:  # a test set named now takes the place of the one named in training
        unset: dict[str, Any] = {"test_features": None, "test_targets": ()}
        settings = replace(settings, **{name: value for name, value in unset.items() if name not in run.given})
    files = part_files(settings, "test")
    cure = "name a test set with --data, or with --test-features and --test-targets"
    if files is None:
        raise sw.UserError(f"{settings.data or run.folder} has no test split; {cure}")
    test = _labelled(run, files, _stored_states(run), run.facts["columns"], speakers)
    is_unsplit = settings.test_features is None and "test" not in find_parts(settings.data or files.features)
    if is_unsplit and (test.fingerprint() == run.facts["utterances"] or "data" not in run.given):
        raise sw.UserError(f"{settings.data} has no test split, and the model was trained on all of it; {cure}")
    if is_unsplit and (rule := rule_of(run)):
        rule.check_unseen(test.keys(), settings.data)
    return test


def _training_files(settings: CorpusSettings) -> PartFiles:
    if (files := part_files(settings, "train")) is None:
        problem = f"{settings.data} has no training split" if settings.data else "there are no data"
        raise sw.UserError(f"{problem}; give a Kaldi or HTK corpus with --data, or --features and --targets")
    return files


def _has_own_validation(settings: CorpusSettings) -> bool:
    return bool(settings.validation_speakers or part_files(settings, "validation"))


def _pool(run: sw.Run[Any], rest: Corpus, whole: Corpus) -> Pool:
    """`rest` is the `whole` training list without the speakers who are held out by name."""
    settings = corpus_settings(run)

    def cut_earlier() -> Rows | None:
        names, share = [each.name for each in rest.utterances], settings.validation_share
        rows = earlier.utterances(names, None if _has_own_validation(settings) else share)
        return rows if whole.fingerprint() == run.facts["utterances"] else None

    return Pool(run, rest.keys(), cut_earlier, rest.speakers() if settings.group_by else None)


def _described(corpus: Corpus) -> str:
    amount = f"utterances ({corpus.lengths.sum():,} frames)"
    return counted(len(corpus), amount, map(str, (corpus.files.features, *corpus.files.targets)))


def _stored_states(run: sw.Run[Any]) -> States:
    """Labels are numbered by the run's own state list, whatever list lies beside them."""
    return States(run.facts["states"], len(run.facts["state_counts"]), run.settings.label_level)


def _given_states(settings: CorpusSettings, files: PartFiles) -> States:
    path = settings.states or (None if settings.state_count else find_state_list(files.features))
    if path is None:
        return States(None, settings.state_count, settings.label_level)
    names = mlf.read_state_list(path)
    if settings.state_count not in (None, len(names)):
        raise sw.UserError(f"{path} has {len(names)} states, not {settings.state_count}; leave out --state-count")
    return States(names, len(names), settings.label_level)


def _labelled(run: sw.Run[Any], files: PartFiles, states: States, columns: int | None, speakers: Speakers) -> Corpus:
    if files.lists_audio:
        files = files._replace(extractor=extractor_of(run, files.features))
    corpus = Corpus.labelled(files, states, columns, run.settings.most_left_out)
    if speakers == "normalisation":
        return corpus.normalised_by_speaker()
    return corpus.attributed() if speakers else corpus
