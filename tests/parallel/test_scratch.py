"""Memory for large messages is used again, but never while anything can still see it."""

import torch

from samplewise.parallel.scratch import Scratch
from samplewise.seeds import CPU

LARGE = 1 << 17


def test_memory_comes_back_only_with_its_last_view():
    scratch = Scratch()
    first = scratch.empty((2, LARGE), torch.float32, CPU).fill_(1)
    address, row = first.data_ptr(), first[1].detach().view(torch.int32)
    del first
    second = scratch.empty((2, LARGE), torch.float32, CPU).fill_(2)
    assert row.view(torch.float32).eq(1).all()
    del row
    smaller = scratch.empty((LARGE + 1,), torch.bfloat16, CPU)
    assert smaller.data_ptr() == address != second.data_ptr()
    assert (smaller.shape, smaller.dtype) == ((LARGE + 1,), torch.bfloat16)


def test_growing_messages_leave_no_smaller_blocks_behind():
    scratch = Scratch()
    for rows in range(1, 6):
        scratch.empty((rows, LARGE), torch.float32, CPU)
    assert [*map(len, scratch._free)] == [5 * LARGE * 4]
