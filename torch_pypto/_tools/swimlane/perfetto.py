"""A timeline in the Trace Event Format, which Perfetto opens."""

import json
from collections import Counter
from typing import Any

from ..._runtime.timeline import Span, Timeline


def render(timeline: Timeline) -> str:
    events: list[dict[str, Any]] = []
    places: dict[object, dict[str, int]] = {}
    for pid, (group, lanes) in enumerate(timeline.lanes().items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": group}})
        for lane in lanes:
            # Perfetto takes a thread whose id is a process's for that process's main thread.
            place = places[lane] = {"pid": pid, "tid": 1000 + len(places)}
            name = f"{group} {lane.number}"
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": name}})

    def at(span: Span) -> dict[str, Any]:
        return {**places[span.lane], "ts": round(span.start, 3)}

    fan_out = Counter(source for source, _ in timeline.edges)
    for span in timeline.spans:
        duration = round(round(span.end, 3) - round(span.start, 3), 3)
        event = {"ph": "X", "name": span.name, "cat": span.level.name.lower(), "dur": duration}
        extra = {"args": {"fan_out": fan_out[span]}} if span in fan_out else {}
        events.append(event | at(span) | extra)
    for number, (source, target) in enumerate(timeline.edges):
        flow = {"name": "needs", "cat": "dispatch", "id": number}
        events += [flow | at(source) | {"ph": "s"}, flow | at(target) | {"ph": "f", "bp": "e"}]
    about = {"title": timeline.title, "notes": timeline.notes()}
    return json.dumps({"traceEvents": events, "otherData": about})
