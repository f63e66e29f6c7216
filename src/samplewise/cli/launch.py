"""`--workers N`: the same command in N processes, through torch's launcher on loopback."""

import json
import logging
import os
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

_MESSAGE_FILE = "SAMPLEWISE_MESSAGE_FILE"


def is_worker() -> bool:
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def announce_worker() -> None:
    """Leave this process's number where the launcher looks when it has a signal to pass on."""
    if _MESSAGE_FILE in os.environ:
        Path(os.environ[_MESSAGE_FILE]).with_name(f"worker-{os.getpid()}").touch()


def fail(message: str, status: int) -> int:
    """Print an error. Of several workers only the first is heard, through the launcher."""
    if is_worker():
        from samplewise.parallel.joining import note_failure

        note_failure()
    if _MESSAGE_FILE in os.environ:
        path = Path(os.environ[_MESSAGE_FILE])
        own = path.with_suffix(f".{os.getpid()}")
        own.write_text(json.dumps([message, status]))
        with suppress(FileExistsError):
            path.hardlink_to(own)
    else:
        print(f"samplewise: error: {message}", file=sys.stderr)
    return status


def launch(workers: int, arguments: list[str]) -> int:
    import torch
    from torch.distributed import TCPStore  # type: ignore[attr-defined]
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    # The launcher's own account of a failure is long, and would bury the cause.
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="samplewise-") as scratch:
        message_file = Path(scratch, "message")
        environment = dict(os.environ)
        os.environ[_MESSAGE_FILE] = str(message_file)
        os.environ["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // workers))
        for _, interface in socket.if_nameindex():
            if interface in ("lo", "lo0"):
                os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = interface
        # Torch's store would listen on every interface. The launcher shares this one, which has our socket.
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
        )
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=workers,
            logs_specs=DefaultLogsSpecs(log_dir=scratch),
            run_id=Path(scratch).name,
            rdzv_backend="static",
            rdzv_endpoint=f"127.0.0.1:{store.port}",
            rdzv_configs={"rank": 0},
            local_addr="127.0.0.1",
            max_restarts=0,
            signals_to_handle="SIGHUP,SIGQUIT",
        )
        received: list[int] = []

        # Torch's own handler kills the workers after 30 seconds, saved or not, and ignores a second Ctrl-C.
        def pass_on(number: int, _: object) -> None:
            processes = [int(path.name.removeprefix("worker-")) for path in Path(scratch).glob("worker-*")]
            if len(processes) < workers:
                raise SignalException("stopped while starting", sigval=signal.Signals(number))
            is_second = number == signal.SIGINT and number in received
            received.append(number)
            for process in processes:
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL if is_second else number)

        handlers = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            elastic_launch(config, sys.executable)("-P", "-m", "samplewise", *arguments)
        except SignalException as stopped:
            return 128 + int(stopped.sigval)
        except ChildFailedError as failed:
            codes = {rank: failure.exitcode for rank, failure in failed.failures.items()}
        else:
            return 0
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            os.environ.clear()
            os.environ.update(environment)
        if message_file.exists():
            return fail(*json.loads(message_file.read_text()))
    if received:
        return 128 + received[0]
    for rank, code in codes.items():
        if code < 0 and -code != signal.SIGTERM:  # SIGTERM is how the launcher ends the survivors
            name = signal.Signals(-code).name
            return fail(
                f"worker {rank} was killed by {name}; run the same command to go on from the last checkpoint",
                1,
            )
    return max(1, *codes.values())
