use rustix::process::{DumpableBehavior, set_dumpable_behavior};

// Spans are made on one thread and freed on another, which the C library's allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // The agent's memory holds credentials and object data. A core size limit of 0 would not keep
    // them in, because the kernel ignores it when it pipes cores to a program.
    if let Err(error) = set_dumpable_behavior(DumpableBehavior::NotDumpable) {
        eprintln!("borehole: error: cannot turn core dumps off: {error}; allow the prctl call");
        return std::process::ExitCode::FAILURE;
    }
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    use_built_in_name_services();
    borehole::main()
}

/// A static glibc would load the host's modules for the others, which are built for another glibc.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn use_built_in_name_services() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: both strings are static and end in NUL, and no other thread exists yet.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}
