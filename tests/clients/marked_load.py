"""marked_load.py prepare BUCKET | run OBJECTS CLIENTS [LARGEST] | repeat FILE OBJECTS CLIENTS

`run` writes, reads and deletes objects. Each has a size of its own, and its bytes repeat its key,
so that a witness can tell whose a file or a block is. `repeat` creates FILE after one such run, and
then runs again for as long as FILE exists.
"""

import contextlib
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from botocore.exceptions import ClientError
from logged_client import BUCKET, connect

SIZES = [5_000, 70_000, 5_000, 300_000, 20_000, 1_200_000, 70_000, 9_000_000, 5_000, 21_000_000]

# Not every server takes a checksum in a trailer.
s3 = connect(request_checksum_calculation="when_required", response_checksum_validation="when_required")


def prepare(bucket: str) -> None:
    with contextlib.suppress(ClientError):
        s3.create_bucket(Bucket=bucket)
    s3.put_object(Bucket=bucket, Key="first", Body=b"x" * 5_000)


def put(key: str, body: bytes) -> None:
    """A SeaweedFS that has just started fails some uploads, traced or not."""
    for _ in range(5):
        with contextlib.suppress(ClientError):
            s3.put_object(Bucket=BUCKET, Key=key, Body=body)
            return
    raise RuntimeError(f"{key} was refused five times")


def key_of(index: int) -> str:
    return f"marked-{index:06}"


def body_of(index: int, size: int) -> bytes:
    """With noise between the marks, no server finds it worth compressing."""
    return ((key_of(index).encode() + random.Random(index).randbytes(243)) * (size // 256 + 1))[:size]


def round_trip(index: int, size: int) -> None:
    key, body = key_of(index), body_of(index, size)
    put(key, body)
    assert s3.get_object(Bucket=BUCKET, Key=key)["Body"].read() == body
    if index % 4 == 0:
        s3.delete_object(Bucket=BUCKET, Key=key)
        with contextlib.suppress(ClientError):
            s3.head_object(Bucket=BUCKET, Key=key)


def run(objects: int, clients: int, largest: int = max(SIZES)) -> None:
    sizes = [min(SIZES[index % len(SIZES)], largest) + index for index in range(objects)]
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(round_trip, range(objects), sizes))


def repeat(flag: Path, objects: int, clients: int) -> None:
    run(objects, clients)
    flag.touch()
    while flag.exists():
        run(objects, clients)


if __name__ == "__main__":
    if sys.argv[1] == "prepare":
        prepare(sys.argv[2])
    elif sys.argv[1] == "repeat":
        repeat(Path(sys.argv[2]), *map(int, sys.argv[3:]))
    else:
        run(*map(int, sys.argv[2:]))
