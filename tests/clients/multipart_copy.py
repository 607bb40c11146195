"""Uploads a file as `aws s3 cp` does: in parts of 8 MiB, ten at a time."""

import os
import sys

import boto3


def main(path: str, bucket: str, key: str) -> None:
    client = boto3.client("s3", endpoint_url=os.environ["S3_ENDPOINT_URL"])
    client.upload_file(path, bucket, key)


main(*sys.argv[1:])
