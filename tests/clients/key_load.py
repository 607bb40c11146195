"""key_load.py ACTION[,ACTION] BUCKET FIRST KEYS CLIENTS [SIZE] | steady BUCKET FILE

The actions are write, read and upload-parts. They use marked keys, as marked_load.py makes them. `steady`
creates FILE, and then writes and reads a small key five times a second for as long as FILE exists.
"""

import contextlib
import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from botocore.exceptions import ClientError
from marked_load import body_of, key_of, s3

SMALLEST_PART = 5 << 20


def write(bucket: str, key: int, size: int) -> None:
    s3.put_object(Bucket=bucket, Key=key_of(key), Body=body_of(key, size + key))


def read(bucket: str, key: int, size: int) -> None:
    assert s3.get_object(Bucket=bucket, Key=key_of(key))["Body"].read() == body_of(key, size + key)


def upload_parts(bucket: str, key: int, size: int) -> None:
    names = {"Bucket": bucket, "Key": key_of(key)}
    names["UploadId"] = s3.create_multipart_upload(**names)["UploadId"]
    parts = [
        {"PartNumber": number, "ETag": s3.upload_part(**names, PartNumber=number, Body=body_of(key, length))["ETag"]}
        for number, length in [(1, SMALLEST_PART), (2, size)]
    ]
    s3.complete_multipart_upload(**names, MultipartUpload={"Parts": parts})


def steady(bucket: str, flag: Path) -> None:
    flag.touch()
    for key in itertools.takewhile(lambda _: flag.exists(), itertools.count(100_000)):
        with contextlib.suppress(ClientError):
            write(bucket, key, 5_000 - key)
            read(bucket, key, 5_000 - key)
        time.sleep(0.2)


def each_key(actions: str, bucket: str, first: int, keys: int, clients: int, size: int = 5_000) -> None:
    def use(key: int) -> None:
        for action in actions.split(","):
            {"write": write, "read": read, "upload-parts": upload_parts}[action](bucket, key, size)

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(use, range(first, first + keys)))


if __name__ == "__main__":
    if sys.argv[1] == "steady":
        steady(sys.argv[2], Path(sys.argv[3]))
    else:
        each_key(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
