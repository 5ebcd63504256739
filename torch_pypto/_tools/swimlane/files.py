"""Writes a timeline's two files."""

from pathlib import Path

from ..._runtime.timeline import Level, Timeline
from . import perfetto, picture


def save(timeline: Timeline, level: Level, folder: Path, name: str) -> list[Path]:
    """Each file appears whole or not at all."""
    shown, paths = timeline.at(level), []
    for suffix, render in ((".json", perfetto.render), (".svg", picture.render)):
        path, partial = folder / f"{name}{suffix}", folder / f".{name}{suffix}.partial"
        try:
            partial.write_text(render(shown), encoding="utf-8", errors="replace")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        paths.append(path)
    return paths
