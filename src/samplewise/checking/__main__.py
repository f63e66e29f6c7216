"""The process that `examine` starts."""

import sys
from pathlib import Path

from samplewise.checking.processes import serve

serve(Path(sys.argv[1]), int(sys.argv[2]))
