"""An export that is a folder of the recipe's own files."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from samplewise.errors import UserError
from samplewise.formats.outputs import claim
from samplewise.recipe.export import ExportFolder


def write_folder(export: ExportFolder, out: Path) -> list[Path]:
    """Write the files, and return their paths. None appears unless all were written."""
    nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if not nearest.is_dir() or (nearest != out and out.suffix.lower() == ".onnx"):
        raise UserError(f"this recipe exports a folder, not ONNX or another file such as {out}; give --out a folder")
    with tempfile.TemporaryDirectory(prefix=".export-", dir=nearest) as scratch:
        export.write(Path(scratch))
        drafts = {out / file.relative_to(scratch): file for file in sorted(Path(scratch).rglob("*")) if file.is_file()}
        return put_in_place(drafts)


def put_in_place(drafts: Mapping[Path, Path]) -> list[Path]:
    """Move each draft to its path, unless any would replace a file of the user's."""
    for path, draft in drafts.items():
        claim(path, content=draft)
    for path, draft in drafts.items():
        # safetensors closes its files to other users. A new file shows what the umask allows.
        with tempfile.TemporaryDirectory(dir=draft.parent) as scratch:
            (probe := Path(scratch, "new")).touch()
            shutil.copymode(probe, draft)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.replace(path)
    return list(drafts)
