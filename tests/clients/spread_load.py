"""spread_load.py FIRST OBJECTS CLIENTS URL...

Writes and reads objects through the nodes in turn. Each object's bytes repeat its key.
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

from logged_client import BUCKET, connect

# The small ones live inside their metadata, and the others have files of their own.
SIZES = [5_000, 70_000, 5_000, 600_000, 1_500_000]

first, objects, clients = map(int, sys.argv[1:4])
nodes = [
    connect(url, request_checksum_calculation="when_required", response_checksum_validation="when_required")
    for url in sys.argv[4:]
]


def round_trip(index: int) -> None:
    key, size = f"marked-{index:06}", SIZES[index % len(SIZES)]
    body = ((key.encode() + random.Random(index).randbytes(243)) * (size // 256 + 1))[:size]
    nodes[index % len(nodes)].put_object(Bucket=BUCKET, Key=key, Body=body)
    assert nodes[(index + 1) % len(nodes)].get_object(Bucket=BUCKET, Key=key)["Body"].read() == body


with ThreadPoolExecutor(clients) as pool:
    list(pool.map(round_trip, range(first, first + objects)))
