"""Uploaded code as an archive whose bytes depend only on its files' names, contents and x bits."""

import hashlib
import importlib.util
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ebbtide.model.errors import PayloadTooLarge
from ebbtide.model.messages import MAX_UPLOAD_BYTES
from ebbtide.model.resources import format_size

MAX_FILES = 100_000
_NEVER_WANTED = (".git", "__pycache__")

Source = str | os.PathLike[str] | ModuleType
Rules = list[tuple[Path, Any]]  # Each .gitignore that applies, outermost first, with its folder.


def pack(sources: Iterable[Source]) -> tuple[str, bytes]:
    """The digest and the archive."""
    import zipfile

    files: dict[str, Path] = {}
    sizes: dict[Path, int] = {}
    for top in map(_locate, sources):
        for path in _walk(top, _outer_rules(top)) if top.is_dir() else (top,):
            name = path.relative_to(top.parent).as_posix()
            if files.setdefault(name, path) != path:
                raise ValueError(f"both {path} and {files[name]} would be uploaded as {name}")
            sizes[path] = path.stat().st_size
            if len(files) > MAX_FILES:
                raise PayloadTooLarge(f"{top} takes the upload past {MAX_FILES:,} files")
    if (total := sum(sizes.values())) > MAX_UPLOAD_BYTES * 0.95:  # The rest is for its index.
        largest = max(sizes, key=sizes.__getitem__)
        raise PayloadTooLarge(
            f"the upload takes {format_size(total)}, and the limit is "
            f"{format_size(MAX_UPLOAD_BYTES * 0.95)}; the largest file is {largest}, at "
            f"{format_size(sizes[largest])}. List what is not needed in a .gitignore"
        )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, path in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o755 if path.stat().st_mode & 0o100 else 0o644) << 16
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return hashlib.sha256(buffer.getvalue()).hexdigest(), buffer.getvalue()


def _locate(source: Source) -> Path:
    if not isinstance(source, ModuleType) and os.path.exists(path := os.path.expanduser(source)):
        return Path(os.path.abspath(path))
    name = source.__name__ if isinstance(source, ModuleType) else str(source)
    top = name.partition(".")[0]  # A submodule cannot be imported without its package.
    spec = importlib.util.find_spec(top) if top.isidentifier() and top != "__main__" else None
    if spec is not None and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    if spec is not None and spec.has_location and spec.origin:
        return Path(spec.origin)
    raise FileNotFoundError(f"cannot upload {name!r}: it is no file, folder or module")


def _rules_in(folder: Path) -> Rules:
    import pathspec

    file = folder / ".gitignore"
    lines = file.read_text("utf-8-sig", "replace").splitlines() if file.is_file() else []
    return [(folder, pathspec.GitIgnoreSpec.from_lines(lines))] if lines else []


def _outer_rules(top: Path) -> Rules:
    """Those of the repository around a folder, unless they ignore the very folder that is named."""
    rules: Rules = []
    for folder in (top, *top.parents):
        rules = rules if folder == top else _rules_in(folder) + rules
        if (folder / ".git").exists():
            return [] if _ignored(top, rules) else rules
    return []


def _ignored(path: Path, rules: Rules) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * path.is_dir()).include
        if verdict is not None:
            return bool(verdict)
    return False


def _walk(folder: Path, rules: Rules, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    rules, above = rules + _rules_in(folder), (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name in _NEVER_WANTED or _ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in above and not (path / "pyvenv.cfg").exists():
            yield from _walk(path, rules, above)


def unpack(archive: bytes, folder: Path, digest: str) -> None:
    import zipfile

    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        if hashlib.sha256(archive).hexdigest() != digest:
            raise ValueError("it does not match its digest")
        members = opened.infolist()
        if (
            len(members) > MAX_FILES
            or sum(member.file_size for member in members) > MAX_UPLOAD_BYTES
        ):
            raise ValueError("it is past the limit")
        folder.mkdir(mode=0o700, exist_ok=True)
        for member in members:
            os.chmod(
                opened.extract(member, folder / digest), member.external_attr >> 16 & 0o755 | 0o600
            )


def import_paths(folder: Path, digest: str) -> list[Path]:
    """A folder that is no package holds things to import, as the folder of a script does."""
    root = folder / digest
    tops = sorted(root.iterdir()) if digest.isalnum() and root.is_dir() else None
    if tops is None:
        return []
    tops = [top for top in tops if not top.name.startswith(".job-")]
    return [root, *(top for top in tops if top.is_dir() and not (top / "__init__.py").exists())]


def discard(folder: Path, digest: str = "") -> None:
    if folder.exists() and (not digest or digest.isalnum()):
        import shutil

        shutil.rmtree(folder / digest, ignore_errors=True)
