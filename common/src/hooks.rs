//! What a uprobe stands for: the low half of its cookie. The high half is the agent's, except
//! where it is described here.

// These four come with a stack.
pub const ENTERED: u32 = 0;
/// The function's first argument is a string.
pub const NAMED_ENTERED: u32 = 1;
pub const UNIT_ENTERED: u32 = 2;
pub const REQUEST_SENT: u32 = 3;

pub const RETURNED: u32 = 4;
pub const REQUEST_CONNECTED: u32 = 5;
pub const REQUEST_ANSWERED: u32 = 6;
pub const STREAM_STARTED: u32 = 7;

pub const GO_TLS_READ: u32 = 8;
pub const GO_TLS_WROTE: u32 = 9;
pub const OPENSSL_READ: u32 = 10;
pub const OPENSSL_WROTE: u32 = 11;

/// The high half is the index of the argument that points to the count of bytes, or 0.
pub const OPENSSL_ENTERED: u32 = 12;
pub const OPENSSL_GIVEN_SOCKET: u32 = 13;
pub const GO_TLS_WRITING: u32 = 14;

pub const GOROUTINE_STARTED: u32 = 15;

// Calls on a multiplexed connection. The first comes with a stack.
pub const CALL_QUEUED: u32 = 16;
/// Another goroutine has begun to wait for a stream's answers.
pub const CALL_AWAITED: u32 = 17;
pub const CALL_ANSWERED: u32 = 18;
pub const STREAM_ANSWERED: u32 = 19;
pub const CALL_RECEIVED: u32 = 20;
pub const CALL_SERVED: u32 = 21;

/// A call of `runtime.casgstatus(g, from, to)`.
pub const GOROUTINE_CHANGED: u32 = 22;
pub const PAUSE_BEGAN: u32 = 23;
pub const PAUSE_ENDED: u32 = 24;

// These three are for a process whose sockets are read at the socket tracepoints.
/// The call in `tls.(*Conn).Read` that copies plain text to the caller.
pub const GO_TLS_COPYING: u32 = 25;
/// The call in `tls.(*Conn).Write` that encrypts and sends plain text.
pub const GO_TLS_SENDING: u32 = 26;
pub const GO_SOCKET_CLOSING: u32 = 27;

/// RocksDB looks up a key. The high half is the index of the argument that points to it.
pub const ROCKSDB_GET: u32 = 28;

/// A task of tokio has been given its id. The high half is where in `pt_regs` that is.
pub const TOKIO_SPAWNED: u32 = 29;

// The streams of grpc-go. The first comes with a stack, and a served one ends with `CALL_SERVED`.
pub const GRPC_OPENED: u32 = 30;
pub const GRPC_CLOSED: u32 = 31;
pub const GRPC_RECEIVED: u32 = 32;

// One record of rustls.
pub const RUSTLS_DECRYPTING: u32 = 33;
pub const RUSTLS_DECRYPTED: u32 = 34;
pub const RUSTLS_ENCRYPTING: u32 = 35;
