"""Puts a checkpoint's files in a folder all at once, even after a process was killed doing so."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_CONFIG = "config.json"
_STAGING = ".partial-"
_MOVING = ".moving"  # in a staging folder: the names of the files that are new to the target


def _left_behind(folder: Path) -> set[Path]:
    """What killed saves had moved to the folder. One that moved its config too was complete."""
    lists = (
        path for path in folder.glob(f"{_STAGING}*/{_MOVING}") if path.with_name(_CONFIG).exists()
    )
    return {folder / Path(name).name for path in lists for name in path.read_text().splitlines()}


def check_is_free(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")
    weights = sorted(set(folder.glob("*.safetensors")) - _left_behind(folder))
    if held := [*folder.glob(_CONFIG), *weights]:
        raise FileExistsError(
            f"{folder} already holds a checkpoint ({held[0].name}), and none is overwritten"
        )


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock goes with its process, so whoever has it finds only the files of dead ones."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise RuntimeError(f"another save is writing to {folder}") from None
        yield
    finally:
        os.close(descriptor)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A hidden folder, whose files move to `folder` if the block completes."""
    check_is_free(folder)
    with ExitStack() as undo:
        for path in (*reversed(folder.parents), folder):
            if not path.exists():
                path.mkdir(exist_ok=True)
                undo.callback(_remove_if_empty, path)
        with _locked(folder):
            check_is_free(folder)
            for path in _left_behind(folder):
                path.unlink(missing_ok=True)
            for path in folder.glob(f"{_STAGING}*"):
                shutil.rmtree(path, ignore_errors=True)
            with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as name:
                yield Path(name)
                # Without its config, no reader takes the folder for a checkpoint.
                paths = sorted(Path(name).iterdir(), key=lambda path: path.name == _CONFIG)
                new = [path.name for path in paths if not (folder / path.name).exists()]
                Path(name, _MOVING).write_text("\n".join(new))
                for each in new:
                    undo.callback((folder / each).unlink, missing_ok=True)
                for path in paths:
                    path.replace(folder / path.name)
                undo.pop_all()
