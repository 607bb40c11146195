"""round_trip.py KEY: stores an object, reads a range of it, and deletes it."""

import sys

from logged_client import BUCKET, connect

if __name__ == "__main__":
    s3, key = connect(), sys.argv[1]
    s3.put_object(Bucket=BUCKET, Key=key, Body=bytes(1_000_000))
    s3.get_object(Bucket=BUCKET, Key=key, Range="bytes=10-109")["Body"].read()
    s3.delete_object(Bucket=BUCKET, Key=key)
