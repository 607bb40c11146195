"""sign.py METHOD BUCKET KEYS

Prints the signed headers of a request for each key from 1 to KEYS, as Lua tables for wrk.
"""

import os
import sys

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials


class UnsignedPayload(S3SigV4Auth):
    def payload(self, request: AWSRequest) -> str:
        return "UNSIGNED-PAYLOAD"


def headers_of(method: str, path: str) -> str:
    request = AWSRequest(method, os.environ["S3_ENDPOINT_URL"] + path)
    credentials = Credentials(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
    UnsignedPayload(credentials, "s3", os.environ["AWS_REGION"]).add_auth(request)
    return "".join(f"['{name}'] = '{value}', " for name, value in request.headers.items())


if __name__ == "__main__":
    for key in range(1, int(sys.argv[3]) + 1):
        print("{" + headers_of(sys.argv[1], f"/{sys.argv[2]}/{key}") + "},")
