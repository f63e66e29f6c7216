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
dispatch = command_line._dispatch


def mark(trainer):
    now = {"wall": time.time(), "cpu": time.process_time(), "examples": trainer.clock.examples}
    with marks.open("a") as file:
        print(json.dumps(now | {"parameters": sum(each.numel() for each in trainer.model.parameters())}), file=file)


def marking(loop):
    def marked(*arguments, callbacks=(), validation=None, best=None, **options):
        return loop(*arguments, callbacks=[*callbacks, sw.Every(f"{period} steps", mark)], **options)

    return marked


def dispatch_marking(arguments):
    """Torch is imported only here, as it is for a user."""
    sw.Trainer.fit, sw.Trainer.rounds = marking(sw.Trainer.fit), marking(sw.Trainer.rounds)
    return dispatch(arguments)


command_line._dispatch = dispatch_marking
runpy.run_module("samplewise", run_name="__main__")
