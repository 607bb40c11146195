"""instrumented_app.py KEY OTLP_URL: an application with OpenTelemetry's SDK that stores an object."""

import sys

from logged_client import BUCKET, connect
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.urllib3 import URLLib3Instrumentor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

if __name__ == "__main__":
    key, collector = sys.argv[1:]
    provider = TracerProvider(resource=Resource.create({"service.name": "gallery"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{collector}/v1/traces")))
    URLLib3Instrumentor().instrument(tracer_provider=provider)
    with provider.get_tracer("gallery").start_as_current_span("save photo"):
        connect().put_object(Bucket=BUCKET, Key=key, Body=bytes(1_000_000))
    provider.shutdown()
