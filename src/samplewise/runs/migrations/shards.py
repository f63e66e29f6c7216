"""Version 2 stored each worker's rows of a sharded tensor as a tensor of their own, named `NAME@shardRANK`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import accumulate

from torch import Tensor

from samplewise.runs.bundles import assemble
from samplewise.tensors import Box, unread

_SHARD = re.compile(r"(.*)@shard(\d+)", re.DOTALL)


def joined(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return them with one `unread` tensor in place of the rows of each sharded one."""
    plain, shards = {}, defaultdict[str, dict[int, Tensor]](dict)
    for name, value in tensors.items():
        if match := _SHARD.fullmatch(name):
            shards[match[1]][int(match[2])] = value
        else:
            plain[name] = value
    for name, by_rank in shards.items():
        rows = [by_rank[rank] for rank in sorted(by_rank)]
        plain[name] = unread((sum(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype, partial(_read, rows))
    return plain


def _read(rows: list[Tensor], wanted: Box) -> Tensor:
    rest, ends = [slice(0, size) for size in rows[0].shape[1:]], accumulate(map(len, rows))
    pieces = (((slice(end - len(each), end), *rest), each.detach) for each, end in zip(rows, ends, strict=True))
    return assemble(wanted, rows[0].dtype, pieces)
