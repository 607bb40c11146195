"""iceberg_client.py URL WAREHOUSE

Creates, loads and drops a table, and prints the method, path and status of each request.
"""

import sys
from typing import Any

from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.schema import Schema
from pyiceberg.types import LongType, NestedField
from requests import Response


def log(response: Response, **_: Any) -> None:
    print(response.request.method, response.request.path_url, response.status_code)


catalog = RestCatalog("catalog", uri=sys.argv[1], prefix=sys.argv[2])
catalog._session.hooks["response"].append(log)
catalog.create_namespace("sales")
catalog.create_table("sales.orders", Schema(NestedField(1, "id", LongType())))
catalog.load_table("sales.orders")
catalog.drop_table("sales.orders")
