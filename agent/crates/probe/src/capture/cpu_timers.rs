//! The timers that sample each CPU. Their program reports only the selected processes.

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
pub(super) struct CpuTimers {
    _links: Vec<PerfEventLink>,
}

impl CpuTimers {
    /// A kernel that refuses them costs only the names of the functions that use the CPU.
    pub fn start(object: &mut Ebpf) -> Self {
        let links = attach(program_named(object, "cpu_sample"));
        let links = links.inspect_err(|error| log::warn!("the CPUs cannot be sampled: {error}"));
        Self { _links: links.unwrap_or_default() }
    }
}

fn attach(program: &mut PerfEvent) -> Result<Vec<PerfEventLink>, Box<dyn std::error::Error>> {
    if program.fd().is_err() {
        program.load()?;
    }
    let mut links = Vec::new();
    for cpu in aya::util::online_cpus().map_err(|(_, error)| error)? {
        let link = program.attach(
            PerfEventConfig::Software(SoftwareEvent::CpuClock),
            PerfEventScope::AllProcessesOneCpu { cpu },
            SamplePolicy::Frequency(CPU_SAMPLE_HERTZ),
            false,
        )?;
        links.push(program.take_link(link)?);
    }
    Ok(links)
}
