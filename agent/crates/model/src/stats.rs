//! What a recording says of each server every second, whatever the sample rate: totals of all
//! requests, the use of resources against their limits, and samples of the CPU.
//!
//! These types are a stored format. Fields can be added, and none can change its meaning.

use serde::{Deserialize, Serialize};

/// How often a second each CPU is sampled. A prime keeps it out of step with timers.
pub const CPU_SAMPLE_HERTZ: u64 = 19;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Declares a struct whose fields are left out of JSON while they have their default values.
macro_rules! sparse {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident: $type:ty,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name {
            $($(#[$doc])* #[serde(skip_serializing_if = "is_default")] pub $field: $type,)+
        }
    };
}

/// Declares such a struct of counters, which can be added and subtracted.
macro_rules! counters {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $field:ident,)+ }) => {
        sparse! { $(#[$meta])* #[derive(Copy, Eq, Hash)] $name { $($(#[$doc])* $field: u64,)+ } }

        impl $name {
            pub fn since(self, earlier: Self) -> Self {
                Self { $($field: self.$field.saturating_sub(earlier.$field),)+ }
            }
        }

        impl std::ops::AddAssign for $name {
            fn add_assign(&mut self, other: Self) {
                $(self.$field = self.$field.saturating_add(other.$field);)+
            }
        }
    };
}

sparse! {
    /// One note of statistics. It can have either part.
    Stats {
        requests: Vec<RequestGroup>,
        resources: Option<Resources>,
        /// It sums up a minute of the clock, and not a second.
        is_per_minute: bool,
    }
}

sparse! {
    /// Requests that ended in the same second, have the same attributes, and are alike in size
    /// and in duration.
    #[derive(Eq, Hash)]
    RequestGroup {
        /// When the last of them ended.
        end_unix_ns: u64,
        operation: String,
        trace_type: String,
        bucket: String,
        /// The start of the key, up to its first slash.
        prefix: String,
        user: String,
        tenant: String,
        client: String,
        user_agent: String,
        status: u16,
        error: String,
        failed: bool,
        sums: RequestSums,
    }
}

counters! {
    RequestSums {
        count,
        duration_ns,
        client_wait_ns,
        unread_ns,
        request_bytes,
        response_bytes,
        /// The samples of the CPU that found their handlers, or goroutines that those had started.
        cpu_samples,
        /// How many had an `X-Forwarded-For` from an address that is not a trusted proxy.
        forwarded,
    }
}

sparse! {
    /// What a server used between two times, and what it was allowed.
    Resources {
        start_unix_ns: u64,
        end_unix_ns: u64,
        /// From the build information of a Go program.
        version: String,
        has_exited: bool,
        /// The period of the slots, while its requests are sampled in slots.
        slot_period_ns: u64,
        usage: Usage,
        /// How many CPUs it may run on.
        cpus: u64,
        cpu_limit_millicores: Option<u64>,
        memory_limit_bytes: Option<u64>,
        open_files: Option<u64>,
        max_open_files: Option<u64>,
        file_systems: Vec<FileSystem>,
        /// Where it was running, the most frequent first.
        cpu_samples: Vec<CpuSamples>,
    }
}

counters! {
    Usage {
        cpu_ns,
        /// The time in which its threads were ready and had no CPU, summed over the threads.
        cpu_wait_ns,
        /// The time in which it was stopped by a signal, or its cgroup was frozen.
        stopped_ns,
        /// The periods of its cgroup's CPU limit in which it had work.
        cpu_periods,
        /// Those of them in which it used up its quota.
        throttled_periods,
        /// The time in which any process ran on the CPUs that it may use.
        host_cpu_ns,
        /// The time that a hypervisor took from those CPUs.
        steal_ns,
        major_faults,
        /// The pages of files that its cgroup had dropped from the cache, and soon read again.
        refaults,
        /// The time in which some task of its cgroup waited for memory. Without cgroup v2, of its host.
        memory_stall_ns,
        /// These three are of its network namespace.
        listen_overflows,
        tcp_segments,
        tcp_retransmits,
    }
}

sparse! {
    /// A mounted file system that the server stores data on.
    FileSystem {
        mount_point: String,
        /// The directories of the server's drives on it, as far as they are known.
        drives: Vec<String>,
        /// Such as `sda1`. It is empty without a block device.
        device: String,
        is_read_only: bool,
        is_unmounted: bool,
        space: Option<Space>,
        /// For how long a `statfs` has had no answer.
        unanswered_ns: u64,
        /// What all processes did on its device.
        io: Option<DeviceIo>,
        io_limits: IoLimits,
    }
}

sparse! {
    #[derive(Copy)]
    Space {
        free_bytes: u64,
        total_bytes: u64,
        free_inodes: u64,
        total_inodes: u64,
    }
}

counters! {
    DeviceIo {
        reads,
        writes,
        flushes,
        read_bytes,
        written_bytes,
        /// The time in which it had a request in flight.
        busy_ns,
        /// The durations of its requests, added up.
        request_ns,
    }
}

sparse! {
    /// What the server's cgroup may do on a device in a second.
    #[derive(Copy)]
    IoLimits {
        reads: Option<u64>,
        writes: Option<u64>,
        read_bytes: Option<u64>,
        written_bytes: Option<u64>,
    }
}

sparse! {
    CpuSamples {
        /// The innermost function that is not plumbing. It is empty if none is known.
        function: String,
        /// The background work that the stack shows, such as `scanner.ScanCycle`.
        work: String,
        count: u64,
    }
}

/// Sizes in one step differ by less than a factor of four. Step 0 goes up to 64 KiB.
pub fn size_step(bytes: u64) -> u8 {
    ((bytes >> 14).max(1).ilog2() / 2) as u8
}

/// Durations in one step differ by less than a factor of two.
pub fn duration_step(nanoseconds: u64) -> u8 {
    (nanoseconds >> 18).max(1).ilog2() as u8
}

/// The start of a user agent. AWS's SDKs go on to list details that differ from request to request.
pub fn program_of(user_agent: &str) -> &str {
    let starts_details = |at: &usize| matches!(user_agent.get(*at..at + 4), Some(" md/" | " ua/"));
    let details = user_agent.match_indices(' ').map(|(at, _)| at).find(starts_details);
    &user_agent[..details.unwrap_or(user_agent.len())]
}

/// The start of a key, with its first slash. A key without one has no prefix.
pub fn prefix_of(key: &str) -> &str {
    key.find('/').map_or("", |slash| &key[..=slash])
}
