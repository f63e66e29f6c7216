"""From the settings to the training, validation and test utterances."""

import zlib
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

import samplewise as sw
from samplewise.digests import spelling
from samplewise.errors import suggest
from samplewise.formats.bad_items import BadItems
from samplewise.formats.packed import plain_name
from samplewise.formats.paths import Part, part_named, part_of_folders
from samplewise.formats.speech.audio import audio_keys
from samplewise.formats.speech.transcripts import Spoken, find_lists, read_spoken
from samplewise.formats.summary import counted
from samplewise.recipes._shared.splits import Pool, Rows, is_from_earlier_release, picked, rule_of
from samplewise.recipes.transcribe.settings import Settings
from samplewise.recipes.transcribe.text import normalised
from samplewise.runs.migrations import splits as earlier

_FEWEST_RECORDINGS = 5
"""With fewer, holding one out would cost training too much."""


class Parts:
    """Reads a list when a part first needs it. What is bad in any of them collects in `bad`."""

    def __init__(self, run: sw.Run[Settings]) -> None:
        settings = run.settings
        if settings.data is None:
            raise sw.UserError(
                "there are no data; give --data a folder with train/wav.scp and train/text, "
                "or with a train.csv that has the columns audio and text"
            )
        self.run, self.settings = run, settings
        self._data = settings.data
        self.bad = BadItems("utterances")
        self._read = cache(self._read_list)
        # 'Anna' must not be trained on where 'anna' is held out.
        self._name = str if is_from_earlier_release(run) else cache(spelling)
        self._count = 0
        self._sources: dict[Spoken, Path] = {}

    @cached_property
    def lists(self) -> dict[Part | None, Path]:
        return find_lists(self._data)

    def __getitem__(self, part: Part) -> list[Spoken]:
        settings = self.settings
        named = {"validation": settings.validation_data, "test": settings.test_data}.get(part)
        speakers = {"validation": settings.validation_speakers, "test": settings.test_speakers}.get(part)
        if named:
            return self.elsewhere(named, part)
        if speakers:
            return self._said_by(speakers, f"--{part}-speakers")
        if part == "test":
            return self._listed("test")
        if part == "validation" and self._has_own_validation():
            return self._listed(part)
        return picked(self._listed("train"), self._pool.to_score(part))

    def cut(self) -> None:
        """Hold out the validation split if there is none, and tie the run to its audio."""
        if not (count := len(self._listed("train"))):
            self.settle()
            raise sw.UserError(f"{self._data} has too few words to train and validate on; give it a training split")
        share = self.settings.validation_share or min(
            0.5, 1 / count
        )  # the best checkpoint has to be chosen on something
        try:
            self._pool.cut(validation=0 if self._has_own_validation() else share, test=0)
        except sw.UserError:
            self.settle()  # bad rows are the likelier cause
            raise

    def _has_own_validation(self) -> bool:
        return bool(self.settings.validation_data or self.settings.validation_speakers or self._listed("validation"))

    @cached_property
    def _pool(self) -> Pool:
        spoken, settings = self._listed("train"), self.settings
        groups = None
        if settings.group_by:
            groups = [each.group or (each.speaker if settings.group_by == "speaker" else "") for each in spoken]
        elif _FEWEST_RECORDINGS <= len({each.audio.path for each in spoken}) < len(spoken):
            # Segments of one recording stay together.
            keys = audio_keys(each.audio._replace(start=0, stop=0, channel=None) for each in spoken)
            groups = [*map(str, keys)]

        def cut_earlier() -> Rows | None:
            share = None if self._has_own_validation() else settings.validation_share
            rows = earlier.utterances([each.name for each in spoken], share)
            return rows if fingerprint(picked(spoken, rows["train"])) == self.run.facts["utterances"] else None

        return Pool(self.run, audio_keys(each.audio for each in spoken), cut_earlier, groups)

    def elsewhere(self, data: Path, part: Part) -> list[Spoken]:
        """Return a part of data that are not trained on, or all of them if they have no parts."""
        lists = find_lists(data)
        if part not in lists and None not in lists:
            raise sw.UserError(f"{data} has no {part} split; name one Kaldi data folder or table in it")
        spoken = [each for each in self._read(lists.get(part) or lists[None]) if each.part in (None, part)]
        is_unsplit = part == "test" and part not in lists and all(each.part is None for each in spoken)
        if is_unsplit and (rule := rule_of(self.run)):
            rule.check_unseen(audio_keys(each.audio for each in spoken), data)
        return spoken

    def settle(self) -> None:
        self.bad.settle(self._count + self.bad.count)

    def leave_out(self, message: str) -> None:
        self.bad.add(message)
        self._count -= 1

    def describe(self, spoken: Sequence[Spoken]) -> str:
        sources = (Path(*self._sources[each].parts[-2:]).as_posix() for each in spoken)
        speakers, seconds = {each.speaker for each in spoken} - {""}, sum(each.audio.seconds for each in spoken)
        length = f"{seconds / 3600:,.1f} h" if seconds > 3600 else f"{seconds / 60:.1f} min"
        voices = f", {len(speakers):,} speaker{'s' * (len(speakers) > 1)}" * bool(speakers)
        return counted(len(spoken), f"utterances ({length}{voices})", sources)

    def _listed(self, part: Part) -> list[Spoken]:
        """Return what the files put in a part, without the speakers who are held out."""
        held_out = {*map(self._name, (*self.settings.validation_speakers, *self.settings.test_speakers))}
        if self.settings.test_speakers:  # a misspelt name must not show only after training
            self._said_by(self.settings.test_speakers, "--test-speakers")
        if part in self.lists:
            spoken = self._read(self.lists[part])
        else:
            whole = self.lists.get(None) or self.lists.get("train")
            spoken = [each for each in self._read(whole) if (each.part or "train") == part] if whole else []
        return [
            each
            for each in spoken
            if self._name(each.speaker) not in held_out and (part != "train" or each.part in (None, part))
        ]

    def _said_by(self, speakers: Sequence[str], flag: str) -> list[Spoken]:
        everything = [each for path in self.lists.values() for each in self._read(path)]
        known = sorted({each.speaker for each in everything} - {""})
        for speaker in speakers:
            if self._name(speaker) not in map(self._name, known):
                cure = (
                    f"{suggest(speaker, known):.300}" if known else "name the speakers in utt2spk or a column speaker"
                )
                raise sw.UserError(f"{flag}: {self.settings.data} has no speaker {speaker!r}; {cure}")
        wanted = {*map(self._name, speakers)}
        return [each for each in everything if self._name(each.speaker) in wanted]

    def _read_list(self, path: Path) -> list[Spoken]:
        verbatim = self.settings.verbatim
        spoken = [each._replace(text=normalised(each.text, verbatim)) for each in read_spoken(path, self.bad)]
        is_named = part_named(plain_name(path).stem) or part_named(path.parent.name)
        if not is_named and not is_from_earlier_release(self.run):
            spoken = _with_parts_of_folders(spoken, path.parent)
        self._count += len(spoken)
        self._sources |= dict.fromkeys(spoken, path)
        return spoken


def _with_parts_of_folders(spoken: list[Spoken], root: Path) -> list[Spoken]:
    """One table may list the files of train/ and of test/. A list of one folder's files is what the user calls it."""
    parts = [each.part or part_of_folders(each.audio.path, root) or "train" for each in spoken]
    if len({*parts}) == 1:
        return spoken
    return [each._replace(part=part) for each, part in zip(spoken, parts, strict=True)]


def fingerprint(spoken: Sequence[Spoken]) -> int:
    """A checksum of the transcripts and the lengths, which stay the same when the files move."""
    return zlib.crc32("\n".join(f"{each.audio.stop - each.audio.start} {each.text}" for each in spoken).encode())
