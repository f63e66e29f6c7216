"""A part of a Kaldi or HTK corpus: an index in memory, and the features where they lie."""

import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from samplewise import digests
from samplewise.errors import UserError
from samplewise.formats.bad_items import BadItems
from samplewise.formats.paths import existing
from samplewise.formats.speech import htk, kaldi
from samplewise.formats.speech.audio_lists import index_audio
from samplewise.formats.speech.computed_features import compute_features
from samplewise.formats.speech.speech_layout import PartFiles
from samplewise.formats.speech.speech_targets import States, read_targets
from samplewise.formats.speech.speech_utterance import Utterance, listed_lines

_KALDI_LINE = re.compile(r"\S+\s+(\|.*|.*(:[0-9]+|\||\.(mat|ark|txt))(\[.*\])?)")
_SMALLEST_DEVIATION = 1e-5

Moments = tuple[np.ndarray, np.ndarray]
"""The mean and the standard deviation of each column."""


@dataclass(frozen=True)
class Corpus:
    files: PartFiles
    utterances: Sequence[Utterance]
    all_targets: np.ndarray | None = None
    target_starts: np.ndarray | None = None
    own_moments: Sequence[Moments] | None = None
    """What normalises each utterance as it is read."""

    @classmethod
    def open(cls, files: PartFiles, columns: int | None = None) -> "Corpus":
        """Return the utterances whose features can be read, and have `columns` columns or as many as most do."""
        bad = BadItems("utterances")
        return cls.indexed(files, list(_index(files, bad)), columns, bad).settled(bad)

    @classmethod
    def labelled(
        cls, files: PartFiles, states: States, columns: int | None = None, most_left_out: float = 0.1
    ) -> "Corpus":
        """Return those that also have a target for each frame. More than a share without them is an error."""
        bad = BadItems("utterances")
        corpus = cls.indexed(files, list(_index(files, bad)), columns, bad)
        targets, starts = read_targets(files, corpus.utterances, states, most_left_out, bad)
        matched = replace(corpus, all_targets=targets, target_starts=starts).subset(
            np.flatnonzero(starts >= 0).tolist()
        )
        return matched.settled(bad)

    @classmethod
    def indexed(cls, files: PartFiles, utterances: Sequence[Utterance], columns: int | None, bad: BadItems) -> "Corpus":
        """Return those of `utterances` whose names and shapes fit. No value is read."""
        widths = Counter(len(each.columns) for each in utterances if each.frames)
        expected = columns or max(widths, key=widths.__getitem__, default=0)
        usual = next((each.name for each in utterances if each.frames and len(each.columns) == expected), "")
        kept: dict[str, Utterance] = {}
        for each in utterances:
            if each.frames and len(each.columns) != expected:
                bad.add(
                    f"{each.place}: the features have {len(each.columns)} columns, and "
                    f"{'the model takes' if columns else f'{usual!r} has'} {expected}; "
                    "compute them all with the same settings"
                )
            elif kept.setdefault(each.name, each) is not each:
                bad.add(f"{files.features}: the utterance {each.name!r} appears twice; rename or remove one")
        if not any(each.frames for each in kept.values()):
            bad.settle(bad.count)
            raise UserError(f"{files.features} holds no frames; check the path")
        return cls(files, list(kept.values()))

    @classmethod
    def joined(cls, corpora: Sequence["Corpus"]) -> "Corpus":
        """Return the utterances of several labelled parts as one."""
        first, utterances = corpora[0], [each for corpus in corpora for each in corpus.utterances]
        return cls(
            first.files._replace(utt2spk=tuple(path for corpus in corpora for path in corpus.files.utt2spk)),
            utterances,
            np.concatenate([corpus.targets(number) for corpus in corpora for number in range(len(corpus))]),
            np.cumsum([0, *(each.frames for each in utterances[:-1])]),
            [moments for corpus in corpora for moments in corpus.own_moments or ()] or None,
        )

    def settled(self, bad: BadItems) -> "Corpus":
        """Read every utterance once, so that NaN shows now and not hours into training, and then settle `bad`."""
        readable, keyed = [], list(self.utterances)
        for number, each in enumerate(self.utterances):
            with bad.catching():
                if each.frames:
                    values = each.read()
                    keyed[number] = each._replace(key=each.key or digests.key(values.tobytes()))
                readable.append(number)
        bad.settle(len(readable) + bad.count)
        return replace(self, utterances=keyed).subset(readable)

    def __len__(self) -> int:
        return len(self.utterances)

    @property
    def columns(self) -> int:
        return next(len(each.columns) for each in self.utterances if each.frames)

    @property
    def lengths(self) -> np.ndarray:
        return np.array([each.frames for each in self.utterances], np.int64)

    def features(self, number: int) -> np.ndarray:
        values = self.utterances[number].read()
        if self.own_moments is not None:
            mean, deviation = self.own_moments[number]
            values = (values - mean) / deviation
        return values

    def targets(self, number: int) -> np.ndarray:
        assert self.all_targets is not None and self.target_starts is not None
        start = self.target_starts[number]
        return self.all_targets[start : start + self.utterances[number].frames]

    def normalised_by_speaker(self) -> "Corpus":
        """Give each speaker's features mean 0 and variance 1, by the CMVN file or else by their own statistics."""
        if self.files.cmvn is None:
            corpus = self.attributed()
            keys, statistics = corpus.speakers(), dict[str, np.ndarray]()
            for key, each in zip(keys, corpus.utterances, strict=True):
                statistics[key] = statistics.get(key, 0) + _statistics(each.read())
        else:
            statistics = kaldi.read_cmvn(self.files.cmvn, self.columns, self.files.roots)
            is_per_utterance = all(each.name in statistics for each in self.utterances)
            corpus = self if is_per_utterance else self.attributed()
            names = [each.name for each in corpus.utterances]
            keys, bad = names if is_per_utterance else corpus.speakers(), BadItems("utterances")
            for key, name in zip(keys, names, strict=True):
                if key not in statistics:
                    bad.add(
                        f"{self.files.cmvn} lacks the speaker {key!r} of the utterance {name!r}; "
                        "run compute-cmvn-stats again"
                    )
            bad.settle(len(corpus))
            corpus = corpus.subset([number for number, key in enumerate(keys) if key in statistics])
            keys = [key for key in keys if key in statistics]
        moments = {key: _moments(statistics[key]) for key in set(keys)}
        return replace(corpus, own_moments=[moments[key] for key in keys])

    def speakers(self) -> list[str]:
        """Return each utterance's speaker: from `utt2spk`, or else the folder in its name."""
        speakers = self._known_speakers()
        if not all(speakers):
            raise UserError(self._lacks_a_speaker(self.utterances[speakers.index("")]))
        return speakers

    def attributed(self) -> "Corpus":
        """Return the utterances that have a speaker. The others are bad items."""
        speakers, bad = self._known_speakers(), BadItems("utterances")
        for speaker, each in zip(speakers, self.utterances, strict=True):
            if not speaker:
                bad.add(self._lacks_a_speaker(each))
        bad.settle(len(self))
        return self.subset([number for number, speaker in enumerate(speakers) if speaker])

    def divided(self, speakers: Collection[str]) -> tuple["Corpus", "Corpus"]:
        """Return what the others say, and what these speakers say."""
        theirs = np.isin(self.speakers(), list(speakers))
        return self.subset(np.flatnonzero(~theirs).tolist()), self.subset(np.flatnonzero(theirs).tolist())

    def _known_speakers(self) -> list[str]:
        names = (each.name.split("/") for each in self.utterances)
        if not self.files.utt2spk:
            return ["".join(parts[-2:-1]) for parts in names]
        table = {name: speaker for path in self.files.utt2spk for name, speaker in kaldi.read_utt2spk(path).items()}
        return [table.get("/".join(parts), table.get(parts[-1], "")) for parts in names]

    def _lacks_a_speaker(self, utterance: Utterance) -> str:
        if self.files.utt2spk:
            return f"{self.files.utt2spk[0]} lacks the utterance {utterance.name!r}; add a line with its speaker"
        return f"{self.files.features}: the utterance {utterance.name!r} has no speaker; put an utt2spk beside it"

    def moments(self, most_utterances: int = 5000) -> Moments:
        """Return the mean and deviation of the features, from utterances spread evenly over the corpus."""
        numbers = range(0, len(self), -(-len(self) // most_utterances))
        return _moments(sum((_statistics(self.features(number)) for number in numbers), start=np.zeros(1)))

    def subset(self, numbers: Sequence[int]) -> "Corpus":
        return replace(
            self,
            utterances=[self.utterances[number] for number in numbers],
            target_starts=None if self.target_starts is None else self.target_starts[list(numbers)],
            own_moments=None if self.own_moments is None else [self.own_moments[number] for number in numbers],
        )

    def sample(self, count: int) -> "Corpus":
        """Return some of the utterances. Their content decides, and not their names or order."""
        return self.subset(sorted(np.argsort(self.keys())[:count].tolist()))

    def keys(self) -> np.ndarray:
        return np.array([each.key for each in self.utterances], np.uint64)

    def fingerprint(self) -> int:
        """A checksum of the utterances' names and lengths."""
        checksum = 0
        for each in self.utterances:
            checksum = zlib.crc32(f"{each.name} {each.frames}\n".encode(), checksum)
        return checksum


def is_kaldi(features: Path) -> bool:
    """Tell Kaldi's lists and archives from HTK's lists and feature files."""
    if features.suffix.lower() == ".scp":
        first_line = next(listed_lines(features), ("", ""))[1]
        return bool(_KALDI_LINE.fullmatch(first_line)) or (
            len(first_line.split()) > 1 and features.stem.lower() == "feats"
        )
    with existing(features).open("rb") as file:
        # An HTK header begins with a count whose highest or lowest bytes are zero.
        head = file.read(4)
    return features.suffix.lower() == ".ark" or (len(head) == 4 and head[0] != 0 != head[3])


def _index(files: PartFiles, bad: BadItems) -> Iterable[Utterance]:
    path = files.features
    if files.extractor is not None:
        return compute_features(index_audio(path, bad, files.roots), files.extractor, bad)
    if is_kaldi(path):
        return kaldi.index_features(path, files.roots, bad)
    if path.suffix.lower() == ".scp":
        return htk.index_features(path, files.roots, bad)
    return [htk.open_features(path).utterance(path.stem)]


def _statistics(features: np.ndarray) -> np.ndarray:
    """Return the sums, the count and the sums of squares in Kaldi's layout."""
    values = features.astype(np.float64)
    return np.array([[*values.sum(axis=0), len(values)], [*(values * values).sum(axis=0), 0]])


def _moments(statistics: np.ndarray) -> Moments:
    mean, mean_square = statistics[:, :-1] / statistics[0, -1]
    deviation = np.sqrt(np.maximum(mean_square - mean * mean, 0))
    # A constant column stays as it is, less its mean.
    return mean.astype(np.float32), np.where(deviation < _SMALLEST_DEVIATION, 1, deviation).astype(np.float32)
