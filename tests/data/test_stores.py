"""Shards and tokens that are read from a server."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pytest

import samplewise as sw
from samplewise.data.lazy import files
from tests.data.shard_files import as_row, rows_from, write_shard
from tests.data.watching import evaluated, flat, read_by


def id_of(row):
    return as_row(row)["id"]


@pytest.fixture
def local(tmp_path):
    (tmp_path / "set").mkdir()
    for number, suffix in enumerate([".parquet", ".jsonl", ".tar", ".arrow", ".feather", ".jsonl.gz"]):
        write_shard(tmp_path / "set" / f"{number}{suffix}", rows_from(150 * number, 150))
    np.save(tmp_path / "set" / "tokens.npy", np.arange(1000))
    return tmp_path / "set"


def test_a_bucket_gives_the_batches_of_a_folder_in_loader_processes_too(local, s3):
    fsspec.filesystem("s3").put(f"{local}/", f"{s3}/set/", recursive=True)

    def batches(place, **options):
        tokens = sw.Tokens(f"{place}/*.npy", 10)
        mixture = sw.mix([sw.Shards(place, id_of), tokens])
        return sw.Batches(mixture, 50, collate=lambda examples: list(map(repr, examples)), **options)

    expected, _ = read_by(1, lambda: batches(local), 5, show=list)
    assert batches(f"{s3}/set").identity() == batches(local).identity()
    assert read_by(1, lambda: batches(f"{s3}/set"), 5, show=list)[0] == expected
    assert read_by(1, lambda: batches(f"{s3}/set", loaders=1), 5, show=list)[0] == expected
    assert flat(evaluated(sw.Batches(sw.Shards(f"{s3}/set", id_of), 50))) == list(range(900))
    with pytest.raises(sw.UserError, match=r"nothing\.parquet cannot be read: it does not exist"):
        sw.Shards(f"{s3}/nothing.parquet")


@pytest.fixture
def server(local, monkeypatch):
    """A web server of `local`. It answers its next requests with the faults in `server.faults`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            fault = web.faults.pop(0) if web.faults else None
            path = local / self.path.partition("?")[0].lstrip("/")
            if isinstance(fault, int) or not path.exists():
                return self.send_error(fault or 404)
            data, wanted = path.read_bytes(), re.findall(r"\d+", self.headers.get("Range", "") * (fault != "whole"))
            data = data[int(wanted[0]) : int(wanted[1]) + 1] if wanted else data
            self.send_response(206 if wanted else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return self.wfile.write(data[: len(data) // 2 if fault == "breaks off" else None] * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    monkeypatch.setattr(files, "RETRY_WAITS", (0.001, 0.002, 0.003, 0.004))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        web.faults, web.url = [], f"http://127.0.0.1:{web.server_port}"
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield web
        web.shutdown()


@pytest.mark.parametrize(("name", "first"), [("0.parquet", 0), ("1.jsonl", 150), ("2.tar", 300)])
@pytest.mark.parametrize("faults", [[429, "breaks off"], [None, 500]])
def test_a_passing_error_is_retried(server, name, first, faults):
    """Blocks are read side by side, so one read may meet all the faults. A third would be warned of."""
    server.faults += [503, 503]
    shards = sw.Shards(f"{server.url}/{name}", id_of)
    server.faults += faults
    assert flat(evaluated(sw.Batches(shards, 50))) == list(range(first, first + 150))
    assert not server.faults


def test_a_store_that_stays_down_is_named_without_the_credentials(server):
    shards = sw.Shards(f"{server.url.replace('//', '//me:secret@')}/0.parquet?signature=secret")
    server.faults += [503] * 5
    with pytest.warns(sw.SamplewiseWarning) as warned, pytest.raises(sw.RunError, match="in 5 attempts") as caught:
        shards[0]
    for message in (str(caught.value), str(warned[0].message)):
        assert f"{server.url}/0.parquet" in message and "secret" not in message


@pytest.mark.parametrize(("fault", "message"), [(403, "Forbidden"), (404, "does not exist"), ("whole", "a part of")])
def test_a_lasting_error_is_not_retried(server, fault, message):
    tokens = sw.Tokens(f"{server.url}/tokens.npy", 10)
    server.faults += [fault]
    with pytest.raises(sw.UserError, match=message):
        tokens[3]
