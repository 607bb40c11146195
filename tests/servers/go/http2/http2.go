// Package http2 has types with the same names as those of net/http's HTTP/2 server, but other
// layouts. Real servers get such types from golang.org/x/net/http2.
package http2

import "net"

type serverConn struct {
	padding [5]uintptr
	conn    net.Conn
}

type responseWriter struct {
	padding uintptr
	rws     *struct{ stream *struct{ id uint32 } }
}

// Namesakes keeps the types' descriptors in the program.
var Namesakes = []any{&serverConn{}, &responseWriter{}}
