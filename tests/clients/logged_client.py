"""A boto3 client that prints a line of JSON for each request, as a witness."""

import io
import json
import os
import sys
import time
from typing import Any

import boto3
from botocore.config import Config

BUCKET = "photos"


def _note_start(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    context["logged"] = {
        "bucket": params.get("Bucket", ""),
        "key": params.get("Key", ""),
        "prefix": params.get("Prefix", ""),
        "start": time.time_ns(),
    }


def _print_request(http_response: Any, parsed: dict[str, Any], model: Any, context: dict[str, Any], **_: Any) -> None:
    # boto3 returns at the head, but a download ends with its body.
    if "Body" in parsed:
        parsed["Body"] = io.BytesIO(parsed["Body"].read())
    line = context["logged"] | {
        "operation": model.name,
        "status": http_response.status_code,
        "error": parsed.get("Error", {}).get("Code") or "",
        # Versity sends it twice.
        "request_id": http_response.headers.get("x-amz-request-id", "").split(",")[0],
        "end": time.time_ns(),
    }
    sys.stdout.write(json.dumps(line) + "\n")


def connect(endpoint: str | None = None, **settings: Any) -> Any:
    """A client that never retries, so that each call is one request."""
    config = Config(retries={"total_max_attempts": 1}, max_pool_connections=64, read_timeout=120, **settings)
    client = boto3.client("s3", endpoint_url=endpoint or os.environ["S3_ENDPOINT_URL"], config=config)
    client.meta.events.register("provide-client-params.s3", _note_start)
    client.meta.events.register("after-call.s3", _print_request)
    return client
