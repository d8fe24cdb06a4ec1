"""A kept run's records as the timeline that a report holds."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from graphprof.core import recording
from graphprof.core.recording import NO_PARENT
from graphprof.tracing.backlog import HeldRun
from graphprof.tracing.fold import fold
from graphprof.tracing.records import HOST_ONLY, flagged
from graphprof.tracing.span import FAILED, NEW_TRACK, ROOT, Clock, Track


def timelines_of(kept: Iterable[HeldRun], clock: Clock) -> tuple[recording.Run, ...]:
    epoch_ns = time.time_ns() - clock()
    return tuple(_timeline(held, epoch_ns) for held in kept)


def _timeline(held: HeldRun, epoch_ns: int) -> recording.Run:
    folded = fold(held.records())
    records, (child, parent) = folded.records, folded.edges
    starts = records["start"]
    parents = np.full(len(records), NO_PARENT)
    parents[child[::-1]] = parent[::-1]  # What lasts through several steps of a stream goes under the first.
    below: dict[int, list[int]] = {}
    by_start = np.argsort(starts, kind="stable")
    for row, above in zip(by_start.tolist(), parents[by_start].tolist(), strict=True):
        below.setdefault(above, []).append(row)

    own_tracks = dict(zip(np.flatnonzero(flagged(records, NEW_TRACK)).tolist(), held.tracks, strict=True))
    rows = by_start[flagged(records, ROOT)[by_start]].tolist()
    positions = [NO_PARENT] * len(rows)
    tracks: list[Track] = []
    host_only = flagged(records, HOST_ONLY).tolist()
    for position, row in enumerate(rows):  # Breadth first: the list grows meanwhile.
        track, above = own_tracks.get(row), positions[position]
        if host_only[row] and (above == NO_PARENT or (track is None and not host_only[rows[above]])):
            track = track or tracks[above]  # It overlaps the device work that is shown there.
            track = replace(track, name=f"{track.name} (host)", pool=0, workers=0)
        tracks.append(track or tracks[above])
        if row in below:
            rows += below[row]
            positions += [position] * len(below[row])

    order, numbers = np.array(rows), {track: number for number, track in enumerate(dict.fromkeys(tracks))}
    origin, pools = int(starts[order].min()), {0: 0}
    return recording.Run(
        started_ns=max(origin + epoch_ns, 0),
        process=os.getpid(),
        tracks=tuple(
            recording.Track(
                track.name,
                pools.setdefault(track.pool, len(pools)),
                track.workers,
                max(track.queued_ns - origin, 0) if track.pool else 0,
            )
            for track in numbers
        ),
        path=tuple(records["path"][order].tolist()),
        parent=tuple(positions),
        start_ns=tuple((starts - origin)[order].tolist()),
        end_ns=tuple((starts + folded.total_ns - origin)[order].tolist()),
        net_ns=tuple(folded.net_ns[order].tolist()),
        track=tuple(map(numbers.__getitem__, tracks)),
        failed=tuple(flagged(records, FAILED)[order].tolist()),
    )
