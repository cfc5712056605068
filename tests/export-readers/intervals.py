"""Reads an interval log with Python's HdrHistogram, and prints what each tag adds up to."""

import json
import math
import sys
from collections import defaultdict

from hdrh.histogram import HdrHistogram
from hdrh.log import HistogramLogReader

HOUR_NS = 3_600_000_000_000


def empty() -> HdrHistogram:
    return HdrHistogram(1, HOUR_NS, 2)


def bucket(histogram: HdrHistogram, share: float) -> list[int]:
    """The least and the greatest value that a percentile can stand for."""
    # This library rounds a percentile's rank to the nearest, where the report rounds it up.
    count = histogram.get_total_count()
    value = histogram.get_value_at_percentile(100 * math.ceil(share * count) / count)
    return [histogram.get_lowest_equivalent_value(value), value]


def main(path: str) -> None:
    reader = HistogramLogReader(path, empty())
    totals: dict[str, HdrHistogram] = defaultdict(empty)
    intervals = []
    while (interval := reader.get_next_interval_histogram()) is not None:
        totals[interval.get_tag()].add(interval)
        intervals.append([interval.get_start_time_stamp(), interval.get_end_time_stamp()])
    tags = {
        tag: {
            "timed": total.get_total_count(),
            "p50": bucket(total, 0.5),
            "p99": bucket(total, 0.99),
            "max": bucket(total, 1),
        }
        for tag, total in totals.items()
    }
    json.dump({"tags": tags, "intervals_unix_ms": intervals}, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
