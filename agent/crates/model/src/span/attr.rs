//! The attributes that a span can have. Their names are a promise to users.

use crate::named_enum;

named_enum! {
    /// What an attribute can give away, which decides how redaction treats it.
    Privacy {
        /// It holds no name, and is never redacted.
        Public = "public",
        /// It is hidden with `bucket`, or more strictly when it may really be another name.
        Bucket = "bucket",
        /// It is hidden with `key`, or more strictly when it may really be another name.
        Key = "key",
        /// It is hidden with `key`.
        KeyPrefix = "key prefix",
        /// Its two parts are hidden with `bucket` and with `key`.
        BucketAndKey = "bucket and key",
        /// It is hidden with `user`.
        User = "user",
        /// It is hidden with `client`.
        Client = "client",
        /// It is dropped whenever `client` is hidden.
        ClientDetail = "client detail",
        /// It is hidden with `bucket`, because it can contain a bucket's name.
        MayHoldBucket = "may hold a bucket",
        /// It is hidden with any of `bucket`, `key` and `user`.
        MayHoldAnyName = "may hold any name",
        /// It is hidden with any field, because some servers name a thread after its work.
        ThreadName = "thread name",
        /// The drive and the product's own file names stay. The other parts are hidden.
        FilePath = "file path",
        /// The labels of volumes are dropped with any of `bucket`, `key` and `user`.
        DeviceLabels = "device labels",
    }
}

macro_rules! attributes {
    ($($(#[doc = $doc:literal])+ $variant:ident = $name:literal, $privacy:ident;)+) => {
        named_enum! { Attr { $($(#[doc = $doc])+ $variant = $name,)+ } }

        impl Attr {
            pub fn privacy(self) -> Privacy {
                match self { $(Self::$variant => Privacy::$privacy,)+ }
            }
        }
    };
}

attributes! {
    /// The bucket. For Tables, the catalog's prefix.
    Bucket = "aws.s3.bucket", Bucket;
    /// The object's key, decoded. For Tables, `namespace/table`.
    Key = "aws.s3.key", Key;
    /// The prefix of a listing.
    Prefix = "aws.s3.prefix", KeyPrefix;
    /// The bucket and key that a copy reads.
    CopySource = "aws.s3.copy_source", BucketAndKey;
    /// The id of a multipart upload.
    UploadId = "aws.s3.upload_id", Public;
    /// The number of a part of a multipart upload.
    PartNumber = "aws.s3.part_number", Public;
    /// The id that the server gave the request.
    RequestId = "aws.request_id", Public;
    /// The HTTP method.
    Method = "http.request.method", Public;
    /// The request's `Range` header.
    Range = "http.request.header.range", Public;
    /// The HTTP status.
    Status = "http.response.status_code", Public;
    /// The bytes of the request's body that really moved, without chunked or aws-chunked framing.
    RequestSize = "http.request.body.size", Public;
    /// The bytes of the response's body that really moved, without chunked framing.
    ResponseSize = "http.response.body.size", Public;
    /// The fixed part of a route that is not S3.
    Route = "http.route", Public;
    /// `http` or `https`.
    UrlScheme = "url.scheme", Public;
    /// The request's `User-Agent` header.
    UserAgent = "user_agent.original", ClientDetail;
    /// The address of the client, or of the node that made a call.
    ClientAddress = "client.address", Client;
    /// The client's TCP port. It is absent behind a trusted proxy.
    ClientPort = "client.port", ClientDetail;
    /// The address of the trusted proxy that the request came through.
    PeerAddress = "network.peer.address", ClientDetail;
    /// The host that an outgoing request or call went to.
    ServerAddress = "server.address", MayHoldBucket;
    /// `2` for HTTP/2. Otherwise it is absent.
    ProtocolVersion = "network.protocol.version", Public;
    /// The server's TCP port.
    ServerPort = "server.port", Public;
    /// The access key id that a request claims, or the user or principal that a remote call names.
    User = "user.id", User;
    /// What went wrong, such as `NoSuchKey`, `client_disconnected` or `EIO`.
    Error = "error.type", Public;
    /// The file's absolute path, as the server sees it.
    FilePath = "file.path", FilePath;
    /// The block device, such as `nvme0n1`.
    Device = "system.device", Public;
    /// `hadoop_rpc`, `grpc`, `ratis_stream`, `minio_grid` or `minio_rest`.
    RpcSystem = "rpc.system.name", Public;
    /// The method of a remote call, if it was seen.
    RpcMethod = "rpc.method", Public;
    /// The status inside a reply, or the class of an exception.
    RpcStatus = "rpc.response.status_code", Public;
    /// The Ozone volume.
    Volume = "ozone.volume", MayHoldBucket;
    /// The container of a call's first block.
    Container = "ozone.container.id", Public;
    /// The id of a call's first block.
    Block = "ozone.block.id", Public;
    /// The offset of a chunk in its block.
    Offset = "ozone.chunk.offset", Public;
    /// The index of a call's entry in the Ratis log.
    LogIndex = "ozone.ratis.log_index", Public;
    /// How long a manager says that a write waited for its locks.
    LockWait = "ozone.lock.wait_ns", Public;
    /// How long it says that the write held them.
    LockHeld = "ozone.lock.held_ns", Public;
    /// The size of a call's request. The size of a batch is shared out among its entries.
    RpcRequestSize = "borehole.request_bytes", Public;
    /// The size of a call's reply.
    RpcResponseSize = "borehole.response_bytes", Public;
    /// The span's type, such as `S3` or `OS`.
    Type = "borehole.type", Public;
    /// The evidence for the span's parent.
    Evidence = "borehole.link", Public;
    /// `inferred`, when the span lasts from when it was first seen on a stack to the end of its
    /// last call.
    Timing = "borehole.timing", Public;
    /// Why the span or its trace is not whole.
    Incomplete = "borehole.incomplete", Public;
    /// The time until the first write of the final response returned.
    FirstByte = "borehole.time_to_first_byte_ns", Public;
    /// How long the server was blocked until the client sent or took more. It includes up to 10 ms
    /// of the server's delay in waking. HTTP/2 requests lack it.
    ClientWait = "borehole.client_wait_ns", Public;
    /// How long a request or a served call lay unread in its socket.
    Unread = "borehole.unread_ns", Public;
    /// The second path of a rename, link or copy.
    Destination = "borehole.destination_path", FilePath;
    /// The directory of the drive that a Storage call used.
    Drive = "borehole.drive", Public;
    /// The bytes that a file call or block request moved. For a remote call, the size of the key,
    /// block or chunk.
    Bytes = "borehole.bytes", Public;
    /// How many calls the span stands for.
    Count = "borehole.count", Public;
    /// The total time of those calls.
    Busy = "borehole.busy_ns", Public;
    /// The duration of the slowest of those calls.
    Slowest = "borehole.slowest_ns", Public;
    /// How far the callee's clock was ahead. The span's times have been corrected by this much.
    ClockSkew = "borehole.clock_skew_ns", Public;
    /// The time in which the request ran.
    OnCpu = "borehole.time.cpu_ns", Public;
    /// The time in which it was ready, and had no CPU or no thread.
    CpuWait = "borehole.time.cpu_wait_ns", Public;
    /// The time in which its cgroup's CPU limit held it.
    Throttled = "borehole.time.throttled_ns", Public;
    /// The time in which it was in a file call.
    OnDisk = "borehole.time.disk_ns", Public;
    /// The time in which the server could not go on until the client sent or took more.
    OnClient = "borehole.time.client_ns", Public;
    /// The time in which it waited for another node, a name server or another service.
    OnService = "borehole.time.service_ns", Public;
    /// The time in which all of it slept, on a lock, a channel or a timer.
    Blocked = "borehole.time.blocked_ns", Public;
    /// The time in which Go's runtime or the JVM had stopped the whole process, in pauses of 1 ms
    /// or more.
    Paused = "borehole.time.pause_ns", Public;
    /// The time in which a remote call had been read, and no handler had taken it.
    Queued = "borehole.time.queue_ns", Public;
    /// The time in which its bytes lay in the socket, and the server did not read them.
    InSocket = "borehole.time.unread_ns", Public;
    /// The time of which nothing is known.
    Unexplained = "borehole.time.unexplained_ns", Public;
    /// The Go function or kernel function in which a task slept.
    Function = "code.function.name", Public;
    /// The name of the thread that slept, cut to 15 bytes.
    Thread = "thread.name", ThreadName;
    /// The name of the thread of the same process that was running when the sleeper was woken.
    Waker = "borehole.waker", ThreadName;
    /// The name that a DNS query asked for.
    Question = "dns.question.name", MayHoldBucket;
    /// How many records the DNS answer had.
    Answers = "borehole.dns.answers", Public;
    /// The connection's time in the accept queue. Only its first request has this.
    AcceptWait = "borehole.connection.accept_ns", Public;
    /// The time from reading the client's hello to the last record of the TLS handshake. Only a
    /// connection's first request has this.
    Handshake = "borehole.connection.tls_handshake_ns", Public;
    /// `client` or `server`, whichever closed the connection first. Only its last request has this.
    ClosedBy = "borehole.connection.closed_by", Public;
    /// The packets that the server sent again.
    Retransmits = "borehole.connection.retransmits", Public;
    /// The packets that reached the server out of order.
    OutOfOrder = "borehole.connection.out_of_order", Public;
    /// How long the client's full TCP window held the response back.
    WindowFull = "borehole.connection.window_full_ns", Public;
    /// A block request's time before the driver had it. It is absent on a stacked device.
    DiskQueue = "borehole.queue_ns", Public;
    /// The mount point of the file of a call that took 10 ms or more.
    MountPoint = "system.filesystem.mountpoint", MayHoldAnyName;
    /// The type of that file system, such as `xfs`, `nfs4` or `fuse.s3fs`.
    FileSystem = "system.filesystem.type", Public;
    /// The devices below that file system, such as `dm-0 (vg-data) on md0 (raid1) on [sda, sdb]`.
    DeviceStack = "borehole.device_stack", DeviceLabels;
    /// The name of a process that used a drive.
    Owner = "borehole.owner.name", Public;
    /// `traced`, `other` or `kernel`.
    OwnerKind = "borehole.owner.kind", Public;
    /// How many block requests that process queued.
    BlockRequests = "borehole.owner.requests", Public;
    /// `slow` or `error`, on the root of a trace that is kept at any sample rate.
    KeptFor = "borehole.sampling.kept_for", Public;
    /// The sampling threshold, on a root whose `tracestate` belongs to its caller.
    Threshold = "borehole.sampling.threshold", Public;
}

impl Attr {
    /// The parts of a request's time, which add up to its length.
    pub const TIME_BUDGET: [Self; 11] = [
        Self::OnCpu,
        Self::CpuWait,
        Self::Throttled,
        Self::OnDisk,
        Self::OnClient,
        Self::OnService,
        Self::Blocked,
        Self::Paused,
        Self::Queued,
        Self::InSocket,
        Self::Unexplained,
    ];

    /// OpenTelemetry's conventions make every header a list.
    pub fn is_list(self) -> bool {
        self == Self::Range
    }
}

named_enum! {
    /// Why a span or its trace is not whole.
    Incomplete {
        /// The ring buffer overflowed while this trace was open.
        EventsLost = "events_lost",
        /// The response was lost or unreadable.
        ResponseUnseen = "response_unseen",
        /// The request's head was past the limit, or partly lost.
        HeadCut = "head_cut",
        /// The request's head could not be parsed.
        HeadMalformed = "head_malformed",
        /// An HTTP/2 connection was joined midway, so some headers are unknown. A request without its
        /// method or path, or an empty PUT, is then `s3.Unknown`.
        HeaderTableUnknown = "header_table_unknown",
        /// A chunk's size was not captured, so the body's size includes its framing.
        FramingUnseen = "framing_unseen",
        /// The connection had too many requests open.
        TooManyPipelined = "too_many_pipelined",
        /// The buffers of all connections were full.
        MemoryLimit = "memory_limit",
        /// The trace, or all open traces, had too many spans.
        SpanLimit = "span_limit",
        /// A call had still not returned 30 s after the response.
        CallInFlight = "call_in_flight",
        /// The completion of a block request was not reported.
        BlockRequestUnseen = "block_request_unseen",
        /// The path of this file call lacks a part.
        PathCut = "path_cut",
        /// The span stands for remote calls that cannot be read.
        Encrypted = "encrypted",
        /// The request was not sampled, or the deep tier was off for some of it. Of its calls, only
        /// the long and the failed ones are sure to be there, and only from while the deep tier was on.
        Summary = "summary",
        /// This work began while the deep tier was off, so it may belong to a request.
        ParentUnseen = "parent_unseen",
        /// The request was still unanswered when this report was made.
        Stuck = "stuck",
        /// The server exited before it answered.
        ServerExited = "server_exited",
        /// The agent stopped before the server answered.
        AgentStopped = "agent_stopped",
        /// Tracing was turned off, or the pod was no longer chosen, before the server answered.
        TargetDisabled = "target_disabled",
        /// The connection was silent for 15 minutes, and the request was unanswered.
        ConnectionSilent = "connection_silent",
    }
}

named_enum! {
    /// Why a span was given its parent.
    Evidence {
        /// The parent's goroutine did the work, or started the goroutine that did.
        Goroutine = "goroutine",
        /// The parent's task of tokio did the work, or spawned the task that did.
        Task = "task",
        /// The parent's thread did the work.
        Thread = "thread",
        /// The parent opened this file, or the path has the parent's key or block.
        Path = "path",
        /// Both carry the same id.
        Content = "content",
        /// The parent sent this request, or the work happened on its connection.
        Connection = "connection",
        /// Both ends know the call by the same key.
        Peer = "peer",
        /// It held up the whole process.
        Process = "process",
        /// Both are about the same block device.
        Device = "device",
        /// The request named its parent in a trace header.
        Wire = "wire",
    }
}
