"""`samplewise`: the commands, and how a mistake ends."""

import argparse
import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from samplewise.cli import launch
from samplewise.errors import RunError, SamplewiseWarning, UserError, suggest
from samplewise.recipes import CATALOG

_HELP = {"-h", "--help"}
_COMMANDS = {
    "recipes": ("", "list the recipes"),
    "data": ("[NAME] [--out DIR]", "download and prepare an example data set, or list them"),
    "train": ("RECIPE|FILE.py [--data PATH] [--run DIR] [--until '3 epochs'] ...", "train, or resume a run"),
    "eval": (
        "RUN [--data PATH] [--split SPLIT] [--json]",
        "score a run's best checkpoint, by default on the test split",
    ),
    "predict": ("RUN [INPUT ...] [--out PATH]", "make predictions with a run's best checkpoint"),
    "report": ("RUN ... [--out PATH]", "write one HTML page about one run or several"),
    "export": ("RUN [--out PATH]", "write a run's best checkpoint as verified ONNX, or as a Hugging Face folder"),
    "check": (
        "RECIPE|FILE.py [--data PATH] [settings]",
        "test that gradient accumulation, a second worker and a resume change no weight",
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see '{self.prog} --help'")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status: 2 for a user's mistake, 1 for a run that failed."""
    launch.announce_worker()
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # results are text in any language
    with warnings.catch_warnings():
        warnings.showwarning = _plain_warnings(warnings.showwarning)
        warnings.simplefilter("always", SamplewiseWarning)
        try:
            return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
        except UserError as error:
            return launch.fail(str(error), 2)
        except RunError as error:
            return launch.fail(str(error), 1)
        except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except OSError as error:
            if error.filename is None:
                raise
            return launch.fail(f"{error.filename}: {error.strerror}; check the path and its permissions", 2)
        except KeyboardInterrupt:
            return 130


def _dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_overview())
        return 0
    if arguments[0] == "--version":
        from importlib.metadata import version

        print("samplewise", version("samplewise"))
        return 0
    command, *rest = arguments
    if command not in _COMMANDS:
        raise UserError(f"there is no command {command!r}; {suggest(command, _COMMANDS)}")
    if command == "recipes":
        print("\n".join(f"{name:16}{purpose}" for name, purpose in CATALOG.items()))
        return 0

    parser = _parser(command)
    if command == "report":
        return _report(parser, rest)
    if command == "data":
        return _data(parser, rest)
    takes_recipe = command in ("train", "check")
    # The target comes first, because only the recipe knows which of the other words are flags' values.
    if not rest or rest[0].startswith("-"):
        if _HELP & set(rest):
            parser.epilog = f"Add --help after the {_COMMANDS[command][0].split()[0]} for the recipe's own flags."
            parser.print_help()
            return 0
        parser.error(f"name the {'recipe' if takes_recipe else 'run folder'} right after {command!r}")
    target = rest[0]
    options, flags = parser.parse_known_args(rest[1:])
    if takes_recipe and target not in CATALOG and not target.endswith(".py"):
        raise UserError(f"there is no recipe {target!r}; {suggest(target, CATALOG)}")
    if not takes_recipe:
        target = str(_local_run(target))
    _import_engine()
    if _HELP & set(flags):
        from samplewise.cli.commands import explain

        return explain(parser, command, target, options, [word for word in flags if word not in _HELP])
    workers = getattr(options, "workers", 1)
    if workers < 1:
        raise UserError(f"--workers={workers} is out of range; give 1 or more")
    if workers > 1 and not launch.is_worker():
        return launch.launch(workers, arguments)

    if command == "check":
        from samplewise.cli.check import check

        return check(target, options.config, flags)

    from samplewise.cli import commands

    if command == "train":
        from samplewise.runs.remote.download import local_copy

        folder = options.run and local_copy(options.run)
        return commands.train(target, folder, options.config, flags, is_dry=options.dry_run, tracker=options.tracker)
    if command == "eval":
        return commands.evaluate(Path(target), options.recipe, options.json, flags)
    if command == "export":
        return commands.export(Path(target), options.recipe, options.out, flags)
    return commands.predict(Path(target), options.recipe, options.device, flags)


def _import_engine() -> None:
    """Keep the garbage collector off the objects that these imports make, which live as long as the process.

    Its passes over them, during the imports and at exit, would take nearly as long as the imports themselves.
    """
    if "torch" in sys.modules or not gc.isenabled():  # called from a program, whose objects are its own affair
        return
    gc.disable()
    try:
        importlib.import_module("samplewise.cli.commands")
        gc.freeze()
    finally:
        gc.enable()


def _local_run(run: str) -> Path:
    from samplewise.runs.remote.download import local_copy, url_of

    if (url := url_of(folder := local_copy(run))) and not folder.exists():
        raise UserError(f"{url} holds no run; give the URL that 'samplewise train' wrote to")
    return folder


def _report(parser: _Parser, arguments: list[str]) -> int:
    """This command needs no recipe, and so does not wait for torch."""
    if _HELP & set(arguments):
        parser.print_help()
        return 0
    options = parser.parse_intermixed_args(arguments)

    from samplewise.runs.remote.download import local_runs
    from samplewise.runs.report import write_report

    print(write_report([run for place in options.runs for run in local_runs(place)], options.out))
    return 0


def _data(parser: _Parser, arguments: list[str]) -> int:
    if _HELP & set(arguments):
        parser.print_help()
        return 0
    options = parser.parse_args(arguments)

    from samplewise.cli import data

    if options.name is None:
        return data.list_sets()
    return data.prepare(options.name, options.out, options.downloads, options.mirror)


def _parser(command: str) -> _Parser:
    usage, purpose = _COMMANDS[command]
    parser = _Parser(
        prog=f"samplewise {command}",
        usage=f"%(prog)s {usage}",
        description=f"{purpose[0].upper()}{purpose[1:]}.",
        add_help=False,
        allow_abbrev=False,
    )
    if command == "train":
        parser.add_argument(
            "--run", metavar="DIR", help="the run folder, or a URL such as s3://BUCKET/RUN (default: runs/RECIPE)"
        )
        parser.add_argument("--dry-run", action="store_true", help="read the data, say what was read, and write no run")
        parser.add_argument("--tracker", choices=("mlflow", "wandb"), help="send the log there too")
    if command in ("train", "check"):
        parser.add_argument("--config", type=Path, metavar="FILE.toml", help="read settings from this file; flags win")
    if command in ("eval", "predict", "export"):
        parser.add_argument("--recipe", metavar="FILE.py", help="the run's recipe file, if it has moved")
    if command == "predict":
        parser.add_argument("--device", help="cpu or cuda (default: a GPU if there is one)")
    if command in ("train", "eval"):
        parser.add_argument(
            "--workers", type=int, default=1, metavar="N", help="data-parallel processes on this machine (default: 1)"
        )
    if command == "eval":
        parser.add_argument("--json", action="store_true", help="print one flat JSON object of metrics")
    if command == "export":
        parser.add_argument("--out", type=Path, metavar="PATH", help="a folder or a .onnx file (default: RUN/export)")
    if command == "data":
        parser.add_argument("name", nargs="?", metavar="NAME", help="a data set, or a recipe that needs one")
        parser.add_argument("--out", type=Path, metavar="DIR", help="the set's folder (default: data/NAME)")
        parser.add_argument(
            "--downloads",
            type=Path,
            default=Path("data", "downloads"),
            metavar="DIR",
            help="where the source files are kept, in a folder per set (default: %(default)s)",
        )
        parser.add_argument("--mirror", metavar="URL", help="get each https://HOST/PATH from URL/HOST/PATH")
    if command == "report":
        parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder of runs")
        parser.add_argument(
            "--out", type=Path, metavar="PATH", help="the page (default: RUN/report.html, or ./report.html for several)"
        )
    return parser


def _overview() -> str:
    lines = [f"  {name} {usage}\n      {purpose}" for name, (usage, purpose) in _COMMANDS.items()]
    return "\n".join(["usage: samplewise COMMAND ...", "", *lines, "", "Each command takes --help."])


def _plain_warnings(show: Any) -> Any:
    def show_ours_plainly(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if not issubclass(category, SamplewiseWarning):
            show(message, category, *place)
        elif os.environ.get("RANK", "0") == "0":
            print(f"samplewise: warning: {message}", file=sys.stderr)

    return show_ours_plainly
