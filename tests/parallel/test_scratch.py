"""Memory for large messages is used again, but never while anything can still see it."""

import platform

import pytest
import torch

from samplewise.parallel.scratch import HeapTrimmer, Scratch
from samplewise.seeds import CPU
from tests.memory import megabytes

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


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's heap is trimmed")
def test_gaps_in_the_heap_go_back_to_the_system_once_they_raise_the_peak():
    trimmer, kept = HeapTrimmer(), []
    trimmer.count(1 << 30)
    for count, is_trimmed in ((1024, False), (6144, True)):
        kept += [torch.ones(1 << 14) for _ in range(count)][15::16]  # 64 kB each, too small for a mapping of its own
        before = megabytes("RssAnon")
        trimmer.count(1 << 30)
        assert (megabytes("RssAnon") < before - 32) == is_trimmed
    assert all(each.eq(1).all() for each in kept)
