"""The checks that a loop makes when training begins, and as it goes on."""

from collections.abc import Sequence

from torch import nn

from samplewise.clock import Clock
from samplewise.data import content
from samplewise.data.batches import Batches
from samplewise.data.content import Content
from samplewise.data.source import Source
from samplewise.engine.context import Context
from samplewise.engine.guards.schedulers import LooseSchedulers
from samplewise.errors import UserError, warn
from samplewise.tensors import named_modules

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Guards:
    """`saved` are the objects in `state=`."""

    def __init__(self, context: Context, saved: Sequence[object], *, saves: bool) -> None:
        self._context, self._saved, self._saves = context, saved, saves
        self._schedulers: LooseSchedulers | None = None

    def check_start(self, clock: Clock, stateful: Sequence[object] = (), *, runs_user_code: bool = True) -> None:
        """Call this when training begins, since a script may set things right after it has built the trainer."""
        schedulers = self._schedulers or LooseSchedulers(self._context.learners, clock)
        if self._schedulers is None:
            if not runs_user_code:
                schedulers.refuse_any()
            if self._saves:
                schedulers.check_saved([*self._saved, *stateful])
        self._schedulers = schedulers

    def check_progress(self, clock: Clock) -> None:
        if self._schedulers is not None:
            self._schedulers.check_stepped(clock)

    def parts_of_a_batch(self, source: Source) -> int:
        """Return among how many workers a batch without a micro-batch size may be cut."""
        workers = self._context.workers
        if (
            workers.count == 1
            or not isinstance(source, Batches)
            or not source.cure_for_workers()
            or source.finds_micro_size
        ):
            return workers.count
        modules = named_modules(self._context.model).items()
        name = next((name for name, each in modules if isinstance(each, _BATCH_NORMS) and each.training), None)
        if name is not None and workers.is_leader:
            warn(
                f"one worker computes each whole batch, since the BatchNorm layer {name} takes its statistics from "
                f"it; to use all {workers.count} workers, give micro_size= (--micro-batch)"
            )
        return workers.count if name is None else 1

    def content_of(self, source: Source, role: str) -> Content:
        """Return what the data hold, if anything depends on that. It is the same on all workers."""
        workers = self._context.workers
        if not (self._saves or workers.count > 1) or source.reaches([self._context.model, *self._saved]):
            return ()
        own = source.content()
        contents = workers.gather(own)
        source.check_shares(workers)
        if source.is_common and not all(content.are_same(contents[0], each) for each in contents[1:]):
            if not all(workers.gather(content.are_same(own, source.content()))):
                return ()  # they draw from a generator that cannot be seeded
            raise UserError(
                f"the workers hold different {role} data, of which each would take only its own part. If they come "
                "from random_split or the like, seed it alike on all workers: call sw.setup() first"
            )
        return contents[0]
