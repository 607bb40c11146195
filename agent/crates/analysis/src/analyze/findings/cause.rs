//! The causes that a finding can name, and what to do about each. Scripts depend on the names.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Info,
    Warning,
    Critical,
}

impl Severity {
    pub fn name(self) -> &'static str {
        ["info", "warning", "critical"][self as usize]
    }
}

macro_rules! causes {
    ($($variant:ident $name:literal $next_step:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
        pub enum Cause { $(#[serde(rename = $name)] $variant,)+ }

        impl Cause {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            pub fn next_step(self) -> &'static str {
                match self { $(Self::$variant => $next_step,)+ }
            }
        }
    };
}

causes! {
    DriveErrors "drive-errors" "Check the drive's health, its mount and the kernel's log.",
    DriveFull "drive-full" "Free some space or inodes on that drive, or add capacity.",
    Hang "hang" "Check the mount and the device that the call waits for, and the kernel's log.",
    SlowDrive "slow-drive" "Check the drive's health, its controller and the kernel's log. Replace it if it stays slow.",
    DriveSaturation "drive-saturation" "Lower the load or add drives. Check any limit that the drives share, such as a controller's or a cloud volume's.",
    DriveContention "drive-contention" "Stop that process, limit its I/O, or move it to another drive.",
    IoLimit "io-limit" "Raise the cgroup's I/O limit, or lower the load.",
    BackgroundWork "background-work" "Slow that work down in the server's settings, or run it at a quieter time.",
    NoisyNeighbor "noisy-neighbor" "Limit the rate or the concurrency of those requests, or move them elsewhere.",
    LargeListing "large-listing" "List with a longer prefix or with a delimiter, or keep fewer keys under one prefix.",
    ExpensiveRequests "expensive-requests" "Open the example trace to see what these requests do.",
    WorkloadChange "workload-change" "Ask the owner of those requests what has changed.",
    Lock "lock" "Spread the writes over more keys, or end the request that holds the key.",
    AdmissionLimit "admission-limit" "Raise the server's limit of concurrent requests, or limit the requests that hold it.",
    Queue "queue" "Give that server more handlers, or lower its load.",
    Cpu "cpu" "Give the server more CPU, or move what uses it.",
    Memory "memory" "Give the server more memory, or move what uses it.",
    OpenFiles "open-files" "Raise the server's limit of open files, and look for a client that leaks connections.",
    RuntimePause "runtime-pause" "Check that process's heap and the settings of its garbage collector.",
    ServerStall "server-stall" "Find what stops the process, or what uses up its threads.",
    ServerDown "server-down" "Read that server's log, and look in the kernel's log for the OOM killer.",
    Failover "failover" "Read the old leader's log, and check the election timeout if the wait was too long.",
    Network "network" "Check that link for errors, drops and congestion.",
    Dependency "dependency" "Check that service, and the way to it.",
    Dns "dns" "Check that name server, or run a cache in front of it.",
    SlowClient "slow-client" "Nothing is needed, unless that client is meant to be faster.",
    RequestErrors "request-errors" "Search for is:error, and check what those clients send and are allowed to do.",
}
