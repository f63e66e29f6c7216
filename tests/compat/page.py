"""Runs the examples of docs/porting.md."""

import re
from contextlib import contextmanager

import torch

from tests.compat.replay import flat
from tests.manual import blocks
from tests.support import ROOT

TEXT = (ROOT / "docs/porting.md").read_text()
START, *EXAMPLES = blocks("docs/porting.md", "python")


def set_ups():
    """Return each row of the table of Slim's set-ups as a program."""
    programs = []
    for row in TEXT.partition("| In Slim |")[2].partition("\n\n")[0].splitlines()[2:]:
        pairs = zip(*(re.findall("`(.+?)`", cell) for cell in row.split("|")[2:4]), strict=True)
        learners = ", ".join(f"sw.Learner(torch.optim.{optimizer}, {arguments})" for optimizer, arguments in pairs)
        start = "p, clip = list(model.parameters()), sw.GlobalNorm(5.0)"
        programs.append(f"{start}\nmodel[0].requires_grad_({'Freeze' not in row})\ntrain([{learners}])")
    return programs


@contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def run(*examples, changes=()):
    """Run the page's start and then `examples` on the CPU, with each of `changes` made. Return their names."""
    code = "\n".join([START, *examples])
    for old, new in [("seed=0", "seed=0, device='cpu'"), *changes]:
        code = code.replace(old, new)
    exec(code, names := {})
    return names


def weights_after(example, changes=()):
    with in_float64():
        return flat(run(example, changes=changes)["model"])


def mixed_trainers():
    """The weights from CNTK's form and from the native one, under the conditions in which the page calls them equal."""
    changes = [
        ("block_size=1000,", "block_size=128, use_nestrov_momentum=False,"),
        ('"1000 samples",', '"128 samples", nesterov=False,'),
        ("-1000 / 1000", "-128 / 1000"),
        ("15 epochs", "6 epochs"),
    ]
    return [weights_after(example, changes) for example in EXAMPLES if "[blockwise, parallel]" in example]
