//! The software events of each CPU: its timer, and its major faults. Their programs report only
//! the selected processes.

use aya::{
    Ebpf,
    programs::{
        PerfEvent,
        perf_event::{PerfEventConfig, PerfEventLink, PerfEventScope, SamplePolicy, SoftwareEvent},
    },
};
use borehole_model::stats::CPU_SAMPLE_HERTZ;

use super::program_named;

/// They stop when this is dropped.
pub(super) struct PerfEvents {
    _links: Vec<PerfEventLink>,
}

impl PerfEvents {
    /// A kernel that refuses them costs only the names of the functions that use the CPU.
    pub fn cpu_timers(object: &mut Ebpf) -> Self {
        let policy = SamplePolicy::Frequency(CPU_SAMPLE_HERTZ);
        let links = attach(program_named(object, "cpu_sample"), SoftwareEvent::CpuClock, policy);
        let links = links.inspect_err(|error| log::warn!("the CPUs cannot be sampled: {error}"));
        Self { _links: links.unwrap_or_default() }
    }

    pub fn major_faults(object: &mut Ebpf) -> Self {
        let (event, policy) = (SoftwareEvent::PageFaultsMaj, SamplePolicy::Period(1));
        let links = attach(program_named(object, "major_fault"), event, policy);
        let links = links.inspect_err(|error| log::warn!("page faults cannot be traced: {error}"));
        Self { _links: links.unwrap_or_default() }
    }
}

fn attach(
    program: &mut PerfEvent,
    event: SoftwareEvent,
    policy: SamplePolicy,
) -> Result<Vec<PerfEventLink>, Box<dyn std::error::Error>> {
    if program.fd().is_err() {
        program.load()?;
    }
    let mut links = Vec::new();
    for cpu in aya::util::online_cpus().map_err(|(_, error)| error)? {
        let link = program.attach(
            PerfEventConfig::Software(event),
            PerfEventScope::AllProcessesOneCpu { cpu },
            policy,
            false,
        )?;
        links.push(program.take_link(link)?);
    }
    Ok(links)
}
