"""A process's memory as Linux reports it. This imports no torch, which would add to the figures."""

from pathlib import Path


def megabytes(field, process="self"):
    """Return "VmHWM", the peak with mapped files, or "RssAnon", the private memory. A process that has ended has 0.

    The peak of getrusage would be the parent's, which a child inherits.
    """
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith(field)), 0)
