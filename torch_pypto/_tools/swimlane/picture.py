"""A timeline as an SVG picture: a row for each lane, a colour for each name."""

import math
from collections import defaultdict
from html import escape
from itertools import cycle

from ..._runtime.timeline import Lane, Level, Span, Timeline

_WIDTH, _LEFT, _RIGHT = 1000, 130, 30
_PLOT = _WIDTH - _LEFT - _RIGHT
_LINE = 18
# The first seven are Okabe and Ito's, which stay distinct to colour-blind readers.
_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#f0e442"),
    *("#332288", "#882255", "#999933", "#663311", "#aaeedd"),
)
_GREYS = ("#999999", "#dddddd", "#222222")


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _colours(spans: list[Span]) -> dict[str, str]:
    """In the order in which the stages end: a stage may start with a sliver, far ahead."""
    ends = {s.name: s.end for s in spans if s.level == Level.CORES}
    work = sorted(ends, key=ends.__getitem__)
    rest = sorted({s.name for s in spans} - set(work))
    return dict(zip(work, cycle(_COLOURS))) | dict(zip(rest, cycle(_GREYS)))


def _ticks(end: float) -> list[float]:
    power = 10 ** math.floor(math.log10(end / 5))
    step = next(power * each for each in (1, 2, 5, 10) if end / (power * each) <= 10)
    return [step * index for index in range(int(end / step) + 1)]


def _bars(spans: list[Span], tops: dict[Lane, tuple[int, int]], scale: float) -> str:
    """One path for all of `spans`. A sliver is left between neighbours, to tell them apart."""
    boxes = dict.fromkeys(
        (
            _LEFT + span.start * scale,
            max((span.end - span.start) * scale - 0.4, 0.4),
            *tops[span.lane],
        )
        for span in spans
    )
    return "".join(f"M{x:.1f} {y}h{w:.1f}v{h}h-{w:.1f}z" for x, w, y, h in boxes)


def render(timeline: Timeline) -> str:
    in_order = sorted(timeline.spans, key=lambda span: span.start)
    colours = _colours(in_order)
    end = max((span.end for span in in_order), default=0.0) or 1.0
    scale = _PLOT / end
    parts = [_text(10, 22, timeline.title, 'font-size="14" font-weight="bold"')]

    x, y = _LEFT, 46
    for name, colour in colours.items():
        width = 32 + 7 * len(name)
        x, y = (x, y) if x + width <= _WIDTH else (_LEFT, y + _LINE)
        parts.append(f'<rect x="{x}" y="{y - 10}" width="11" height="11" fill="{colour}"/>')
        parts.append(_text(x + 15, y, name))
        x += width

    y += 14
    tops: dict[Lane, tuple[int, int]] = {}
    for group, lanes in timeline.lanes().items():
        pitch = min(max(200 // len(lanes), 3), 24 if len(lanes) == 1 else 9)
        height = pitch * len(lanes)
        parts.append(
            f'<rect x="{_LEFT}" y="{y}" width="{_PLOT}" height="{height}" fill="#f6f6f6"/>'
        )
        label = f"{group} ({len(lanes)})" if len(lanes) > 1 else group
        parts.append(_text(_LEFT - 8, y + height / 2 + 4, label, 'text-anchor="end"'))
        tops |= {lane: (y + row * pitch, pitch - 1) for row, lane in enumerate(lanes)}
        y += height + 12

    by_name = defaultdict(list)
    for span in sorted(in_order, key=lambda span: -span.level):
        by_name[span.name].append(span)
    for name, spans in by_name.items():
        parts.append(f'<path fill="{colours[name]}" d="{_bars(spans, tops, scale)}"/>')

    unit, size = ("s", 1e6) if end > 5e6 else ("ms", 1e3) if end > 5e3 else ("µs", 1)
    for tick in _ticks(end):
        place = _LEFT + tick * scale
        parts.append(f'<path stroke="#222" d="M{place:.1f} {y - 10}v6"/>')
        parts.append(_text(place, y + 9, f"{tick / size:g} {unit}", 'text-anchor="middle"'))
    y += 14
    for note in timeline.notes():
        y += _LINE
        parts.append(_text(10, y, note, 'fill="#555"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 10}" '
        'font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
