// Jaeger's storage and query service behind OTLP. The release also links in Kafka, Prometheus
// and other parts that no test uses, and that make it slow to build.
package main

import (
	"log"

	"github.com/jaegertracing/jaeger/cmd/jaeger/internal/exporters/storageexporter"
	"github.com/jaegertracing/jaeger/cmd/jaeger/internal/extension/jaegerquery"
	"github.com/jaegertracing/jaeger/cmd/jaeger/internal/extension/jaegerstorage"
	"github.com/jaegertracing/jaeger/cmd/jaeger/internal/extension/remotestorage"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/confmap/provider/envprovider"
	"go.opentelemetry.io/collector/confmap/provider/fileprovider"
	"go.opentelemetry.io/collector/otelcol"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func parts() (otelcol.Factories, error) {
	return otelcol.Factories{
		Receivers: must(otelcol.MakeFactoryMap(otlpreceiver.NewFactory())),
		Exporters: must(otelcol.MakeFactoryMap(storageexporter.NewFactory())),
		Extensions: must(otelcol.MakeFactoryMap(
			jaegerstorage.NewFactory(), jaegerquery.NewFactory(), remotestorage.NewFactory(),
		)),
	}, nil
}

func main() {
	settings := otelcol.CollectorSettings{Factories: parts}
	settings.ConfigProviderSettings.ResolverSettings.ProviderFactories =
		[]confmap.ProviderFactory{envprovider.NewFactory(), fileprovider.NewFactory()}
	if err := otelcol.NewCommand(settings).Execute(); err != nil {
		log.Fatal(err)
	}
}
