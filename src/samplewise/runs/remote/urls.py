"""Telling a URL from a path, and where its local copy lies."""

import os
import re
from pathlib import Path
from urllib.parse import quote

from samplewise.errors import UserError, suggest, warn
from samplewise.home import cache_folder

_URL = re.compile(r"([a-zA-Z][\w+-]+):(/*)(.*)", re.DOTALL)
_PASSWORD_OR_QUERY = re.compile(r"^[^/]*:(?!\d+(/|$)).*@|\?")
_CLOUDS = ("s3", "gs", "gcs", "az", "abfs")


def as_url(place: str | os.PathLike[str]) -> str | None:
    """Return the URL that `place` is, or None if it is a path.

    >>> as_url("s3://bucket/run/"), as_url(Path("s3://bucket/run")), as_url("runs/12:30")
    ('s3://bucket/run', 's3://bucket/run', None)
    """
    text = os.fspath(place)
    if text.startswith(tuple(f"{cloud}//" for cloud in _CLOUDS)) and not Path(text).exists():
        raise UserError(f"the URL that starts with {text.partition('/')[0]}// lacks a colon before the slashes; add it")
    if not (match := _URL.fullmatch(text)):
        return None
    protocol, slashes, rest = match[1].lower(), match[2], match[3].rstrip("/")
    if not slashes and (protocol not in _CLOUDS or Path(text).exists()):
        return None
    if Path(text, "checkpoints").is_dir():
        warn(f"using the run in the local folder {Path(text).absolute()}; move that away to use the URL")
        return None

    import fsspec

    if protocol not in fsspec.available_protocols():
        raise UserError(f"{protocol}:// is not a known store; {suggest(protocol, fsspec.available_protocols())}")
    if _PASSWORD_OR_QUERY.search(rest):
        raise UserError(
            f"the {protocol}:// URL holds a password or a query, which would end up in logs; "
            "give credentials in the environment, or in fsspec's configuration"
        )
    is_local = protocol in ("file", "local")
    # A `Path` makes one slash of two.
    if not rest or (len(slashes) != (3 if is_local else 2) and (isinstance(place, str) or not slashes)):
        form = "/FOLDER/RUN" if is_local else "BUCKET/RUN"
        raise UserError(f"{text} is not a whole URL; write {protocol}://{form}")
    if {"", ".", ".."} & set(rest.split("/")):
        raise UserError(f"{text} has an empty part, or one of dots alone; correct the URL")
    return f"{protocol}://{'/' if is_local else ''}{rest}"


def local_path(url: str) -> Path:
    """Return the folder of the local copy. That of one URL never lies within that of another."""
    protocol, _, rest = url.partition("://")
    name = "+".join(quote(part, safe="") for part in rest.strip("/").split("/"))
    return Path(os.environ.get("SAMPLEWISE_LOCAL_COPIES") or cache_folder("runs"), protocol, name).absolute()
