"""Decodes a trace with Perfetto's schema, and prints its slices as JSON.

It stands in for the trace processor, and follows its rules: events are sorted by time, keeping the
file's order among equals; an end closes its track's innermost slice; a flow must have begun before
it ends. Where the trace processor would drop an event, this fails.
"""

import json
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import (
    Trace,
    TrackDescriptor,
    TrackEvent,
)


@dataclass
class Slice:
    track: int
    row: list[str]
    category: str
    name: str
    start: int
    end: int
    parent: int | None
    arguments: dict[str, int | str | bool]
    arrows_from: list[int] = field(default_factory=list)


def decode(path: str) -> Trace:
    trace = Trace.FromString(Path(path).read_bytes())
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == size, "a field is not in Perfetto's schema"
    assert all(packet.trusted_packet_sequence_id for packet in trace.packet)
    return trace


def rows(trace: Trace) -> dict[int, list[str]]:
    """Each track's name, after those of its ancestors."""
    names: dict[int, list[str]] = {}
    for packet in trace.packet:
        if packet.HasField("track_descriptor"):
            track = packet.track_descriptor
            assert track.uuid != 0 and track.uuid not in names
            merging = TrackDescriptor.SIBLING_MERGE_BEHAVIOR_BY_SIBLING_MERGE_KEY
            assert track.sibling_merge_behavior == merging and track.sibling_merge_key
            assert track.child_ordering == TrackDescriptor.EXPLICIT
            above = names[track.parent_uuid] if track.HasField("parent_uuid") else []
            names[track.uuid] = [*above, track.name]
    return names


def slices(trace: Trace) -> list[Slice]:
    names = rows(trace)
    found: list[Slice] = []
    stacks: dict[int, list[int]] = defaultdict(list)
    flows: dict[int, int] = {}
    packets = [packet for packet in trace.packet if packet.HasField("track_event")]
    for packet in sorted(packets, key=lambda packet: packet.timestamp):
        assert packet.HasField("timestamp")
        event, time = packet.track_event, packet.timestamp
        track = event.track_uuid
        stack = stacks[track]
        if event.type == TrackEvent.TYPE_SLICE_END:
            found[stack.pop()].end = time
            continue
        assert event.type in (TrackEvent.TYPE_SLICE_BEGIN, TrackEvent.TYPE_INSTANT)
        arguments = {
            argument.name: getattr(argument, argument.WhichOneof("value"))
            for argument in event.debug_annotations
        }
        (category,) = event.categories
        parent = stack[-1] if stack else None
        new = Slice(track, names[track], category, event.name, time, time, parent, arguments)
        new.arrows_from = [flows.pop(flow) for flow in event.terminating_flow_ids]
        flows.update((flow, len(found)) for flow in event.flow_ids)
        if event.type == TrackEvent.TYPE_SLICE_BEGIN:
            stack.append(len(found))
        found.append(new)
    assert not any(stacks.values()), "a slice never ends"
    assert not flows, "a flow never ends"
    return found


if __name__ == "__main__":
    print(json.dumps([vars(each) for each in slices(decode(sys.argv[1]))]))
