// A small server for testing each release of Go: `server ADDRESS WEBHOOK`.
//
// It serves HTTP/1.1 and HTTP/2 over TLS, with public.crt and private.key from its directory.
// Each request's body is stored by another goroutine, in a file named "blob-KEY". The server then
// calls the webhook.
package main

import (
	"io"
	"log"
	"net/http"
	"os"
	"path"

	"server/http2"
)

// The compiler inlines this, so only the runtime's inlining tables know that it is on the stack.
func flush(file *os.File) error {
	return file.Sync()
}

//go:noinline
func store(key string, body io.Reader) error {
	file, err := os.Create("blob-" + key)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := io.Copy(file, body); err != nil {
		return err
	}
	return flush(file)
}

//go:noinline
func notify(webhook string) error {
	response, err := http.Get(webhook)
	if err != nil {
		return err
	}
	return response.Body.Close()
}

func serve(writer http.ResponseWriter, request *http.Request) {
	stored := make(chan error)
	go func() { stored <- store(path.Base(request.URL.Path), request.Body) }()
	err := <-stored
	if err == nil {
		err = notify(os.Args[2])
	}
	if err != nil {
		http.Error(writer, err.Error(), http.StatusInternalServerError)
	}
}

func main() {
	log.Printf("linked with %T and %T", http2.Namesakes...)
	log.Fatal(http.ListenAndServeTLS(os.Args[1], "public.crt", "private.key", http.HandlerFunc(serve)))
}
