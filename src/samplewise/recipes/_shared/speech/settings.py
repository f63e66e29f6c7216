"""The settings that name a corpus and its parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NotRequired

import samplewise as sw
from samplewise.recipes._shared.settings import RecipeSettings
from samplewise.recipes._shared.splits import SplitFacts


@dataclass(frozen=True)
class CorpusSettings(RecipeSettings):
    may_change: ClassVar[tuple[str, ...]] = ("most_left_out",)
    old_names: ClassVar[Mapping[str, str]] = {
        "valid_features": "validation_features",
        "valid_targets": "validation_targets",
    }

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    features: Path | None = None
    """The training features, in place of those in --data: a Kaldi data folder, scp or archive, or an HTK scp."""
    targets: tuple[Path, ...] = ()
    """The training targets: pdf ids (scp or archives, gzipped too) or MLFs. By default, those beside the features."""
    validation_features: Path | None = None
    """The validation features."""
    validation_targets: tuple[Path, ...] = ()
    """The validation targets."""
    test_features: Path | None = None
    """The features that `eval` scores."""
    test_targets: tuple[Path, ...] = ()
    """The targets that `eval` scores."""
    utt2spk: tuple[Path, ...] = ()
    """The speakers of any part, on top of the utt2spk beside its features. With none, the folder in each HTK name."""
    states: Path | None = None
    """The state list. By default state.list or lang/pdfs.txt. Kaldi targets need none."""
    state_count: int | None = None
    """The number of pdfs, if there is no state list. By default, the highest id in training plus one."""
    label_level: int = 0
    """The level of an MLF's labels to train on, from 0."""
    validation_share: float = 0.05
    """The share of the training utterances that is held out, if there is no validation split."""
    group_by: Literal["speaker"] | None = None
    """Hold out whole speakers for that share."""
    most_left_out: float = 0.1
    """The share of a part's utterances that may lack matching targets. More is an error."""
    compute: Literal["mfcc", "fbank"] | None = None
    """Compute these features from wav.scp, even if there are stored ones. Without stored ones, mfcc is the default."""
    feature_config: Path | None = None
    """Kaldi's options for computing them. By default conf/mfcc.conf or conf/fbank.conf, or else Kaldi's defaults."""
    validation_speakers: tuple[str, ...] = ()
    """Validate on all that these speakers say, and train on none of it."""
    test_speakers: tuple[str, ...] = ()
    """Keep all that these speakers say for `eval`, and train on none of it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_sizes("state_count")
        self.check_range("label_level", 0)
        self.check_range("validation_share", 0, 1)
        self.check_range("most_left_out", 0, 1)
        if both := sorted({*self.validation_speakers} & {*self.test_speakers}):
            raise sw.UserError(f"{both[0]!r} is in --validation-speakers and --test-speakers; remove one")
        if self.validation_features and self.validation_speakers:
            raise sw.UserError("--validation-features and --validation-speakers both name that split; give one")


class SpeechFacts(SplitFacts):
    columns: int
    states: list[str] | None
    state_counts: list[int]
    utterances: int
    """Their checksum."""
    targets: NotRequired[str]
    """The digest of the training targets."""
    extractor: NotRequired[dict[str, Any]]
    """How features are computed from audio."""
