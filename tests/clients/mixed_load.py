"""mixed_load.py prepare|run REQUESTS CLIENTS

`run` sends PUT, GET, HEAD, LIST, DELETE and multipart requests, each job on a key of its own.
`prepare` stores the objects that those jobs expect.
"""

import contextlib
import random
import sys
from concurrent.futures import ThreadPoolExecutor

from botocore.exceptions import ClientError
from logged_client import BUCKET, connect

KINDS = {"put": 30, "get": 25, "head": 12, "list": 12, "delete": 15, "missing": 4, "multipart": 2}
# Small objects live inside their metadata file; larger ones have part files.
SIZES = [100, 4096, 4096, 70_000, 400_000, 1_500_000]
SMALLEST_PART = 5 << 20

Job = tuple[str, str, int]
s3 = connect()


def jobs(count: int) -> list[Job]:
    chance = random.Random(1)
    kinds = chance.choices(list(KINDS), list(KINDS.values()), k=count)
    return [(kind, f"{kind}-{index:06}", chance.choice(SIZES)) for index, kind in enumerate(kinds)]


def prepare(job: Job) -> None:
    kind, key, size = job
    names = {"get": [key], "head": [key], "delete": [key], "list": [f"{key}/a", f"{key}/b"]}
    for name in names.get(kind, []):
        s3.put_object(Bucket=BUCKET, Key=name, Body=bytes(size))


def multipart(key: str, size: int) -> None:
    upload = {"Bucket": BUCKET, "Key": key}
    upload["UploadId"] = s3.create_multipart_upload(**upload)["UploadId"]
    parts = [
        {"PartNumber": number, "ETag": s3.upload_part(**upload, PartNumber=number, Body=bytes(length))["ETag"]}
        for number, length in [(1, SMALLEST_PART), (2, size)]
    ]
    s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})


def run(job: Job) -> None:
    kind, key, size = job
    match kind:
        case "put":
            s3.put_object(Bucket=BUCKET, Key=key, Body=bytes(size))
        case "get":
            s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()
        case "head":
            s3.head_object(Bucket=BUCKET, Key=key)
        case "list":
            s3.list_objects_v2(Bucket=BUCKET, Prefix=f"{key}/")
        case "delete":
            s3.delete_object(Bucket=BUCKET, Key=key)
        case "missing":
            with contextlib.suppress(ClientError):
                s3.get_object(Bucket=BUCKET, Key=key)
        case "multipart":
            multipart(key, size)


if __name__ == "__main__":
    step, requests, clients = sys.argv[1:]
    with ThreadPoolExecutor(int(clients)) as pool:
        list(pool.map({"prepare": prepare, "run": run}[step], jobs(int(requests))))
