"""every_operation.py path|virtual DOMAIN

Calls each operation in boto3's model of S3 once, with the least that it requires. Most are
refused, which does not matter: the request is still that operation.
"""

import contextlib
import os
import socket
import sys
from typing import Any

from botocore import xform_name
from botocore.exceptions import ClientError
from logged_client import connect

GIVEN = {"Bucket": "no-such-bucket", "Key": "a folder/é+%41?.txt", "CopySource": "photos/source"}


def least(shape: Any, name: str = "") -> Any:
    if name in GIVEN:
        return GIVEN[name]
    match shape.type_name:
        case "structure":
            members = list(shape.members)[:1] if shape.is_tagged_union else shape.required_members
            return {member: least(shape.members[member], member) for member in members}
        case "list":
            return [least(shape.member)]
        case "string":
            return shape.enum[0] if shape.enum else "x" * max(shape.metadata.get("min", 1), 1)
        case other:
            return {"boolean": True, "blob": b"x", "map": {}}.get(other, 1)


if __name__ == "__main__":
    style, domain = sys.argv[1:]
    resolve = socket.getaddrinfo
    # Every name that the client makes up stands for the server on loopback.
    socket.getaddrinfo = lambda _host, *rest, **named: resolve("127.0.0.1", *rest, **named)
    port = os.environ["S3_ENDPOINT_URL"].rsplit(":", 1)[1]
    s3 = connect(f"http://{domain}:{port}", s3={"addressing_style": style})
    model = s3.meta.service_model
    for operation in model.operation_names:
        shape = model.operation_model(operation).input_shape
        with contextlib.suppress(ClientError):
            getattr(s3, xform_name(operation))(**(least(shape) if shape else {}))
