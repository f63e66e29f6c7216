"""`samplewise train` without validation, noting the clocks every few steps. It runs on any checkout.

usage: python -P recipes_timed.py MARKS.jsonl STEPS train RECIPE ...
"""

import json
import runpy
import sys
import time
from pathlib import Path

import samplewise as sw
from samplewise.cli import main as command_line

marks, period = Path(sys.argv.pop(1)), sys.argv.pop(1)


def mark(trainer):
    now = {"wall": time.time(), "cpu": time.process_time(), "examples": trainer.clock.examples}
    with marks.open("a") as file:
        print(json.dumps(now | {"parameters": sum(each.numel() for each in trainer.model.parameters())}), file=file)


def marking(loop):
    def marked(*arguments, callbacks=(), validation=None, best=None, **options):
        return loop(*arguments, callbacks=[*callbacks, sw.Every(f"{period} steps", mark)], **options)

    return marked


getattr(command_line, "_import_engine", lambda: None)()  # as this checkout's command line would
sw.Trainer.fit, sw.Trainer.rounds = marking(sw.Trainer.fit), marking(sw.Trainer.rounds)
runpy.run_module("samplewise", run_name="__main__")
