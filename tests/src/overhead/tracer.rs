//! The tracers that are compared, and what the kernel says of their processes.

use std::{
    collections::HashMap,
    fmt, fs,
    os::fd::{FromRawFd, OwnedFd},
    process::Command,
    time::Duration,
};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{
    agent::Agent,
    collector::Sink,
    minio::{BUCKET, Minio},
    process::{Running, cpu_time, output, resident_bytes},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Tracer {
    None,
    Borehole {
        types: &'static str,
        rate: f64,
    },
    /// MinIO's own, for the types that it has of those five.
    Mc,
}

pub struct Attached(Option<Agent>, Tracer);

pub struct ProbeTime {
    pub name: String,
    pub runs: u64,
    pub nanoseconds: u64,
}

impl Tracer {
    pub const FIVE_TYPES: &str = "s3,object,storage,os,disk";

    pub(super) fn start(self, minio: &Minio, sink: &Sink) -> Result<Attached> {
        let process = match self {
            Self::None => None,
            Self::Borehole { types, rate } => Some(Agent::start(&format!(
                "proxy --pid {} --endpoint {} --type {types} --sample-rate {rate}",
                minio.pid(),
                sink.url
            ))?),
            Self::Mc => {
                let mut mc = Running::start(
                    &mut minio.mc_command("admin trace --call s3,storage,os local")?,
                )?;
                let mut request = minio.curl("--head", &format!("{}/{BUCKET}/1", minio.url()));
                mc.wait_until("it traced", |mc| {
                    output(&mut request).is_ok() && !mc.stdout().is_empty()
                })?;
                Some(Agent(mc))
            }
        };
        Ok(Attached(process, self))
    }
}

impl Attached {
    fn pid(&self) -> Option<u32> {
        self.0.as_ref().map(|agent| agent.0.pid())
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        self.pid().map_or(Ok(Duration::ZERO), cpu_time)
    }

    /// The fields of each of its descriptors that has this one, by that one's value.
    fn descriptors(&self, id: &str) -> Result<HashMap<u64, HashMap<String, u64>>> {
        let Some(pid) = self.pid() else { return Ok(HashMap::new()) };
        let field = |line: &str| {
            line.split_once(':')
                .and_then(|(name, value)| Some((name.to_owned(), value.trim().parse().ok()?)))
        };
        let read = |entry: fs::DirEntry| {
            let fields: HashMap<String, u64> =
                fs::read_to_string(entry.path()).ok()?.lines().filter_map(field).collect();
            Some((*fields.get(id).filter(|_| !fields.contains_key("link_id"))?, fields))
        };
        Ok(fs::read_dir(format!("/proc/{pid}/fdinfo"))?.flatten().filter_map(read).collect())
    }

    /// Its own pages and its kernel maps. The ring is mapped twice over, and counted once.
    pub fn memory(&self) -> Result<u64> {
        let Some(pid) = self.pid() else { return Ok(0) };
        let maps: u64 =
            self.descriptors("map_id")?.values().filter_map(|it| it.get("memlock")).sum();
        let mappings = fs::read_to_string(format!("/proc/{pid}/smaps"))?;
        let of_maps = mappings.split("bpf-map").skip(1).filter_map(|rest| {
            rest.split_once("\nRss:")?.1.split_whitespace().next()?.parse::<u64>().ok()
        });
        Ok(resident_bytes(pid)? - (of_maps.sum::<u64>() << 10) + maps)
    }

    pub fn probe_times(&self) -> Result<Vec<ProbeTime>> {
        let mut times = Vec::new();
        for (id, fields) in
            self.descriptors("prog_id")?.into_iter().filter(|(_, it)| it["run_cnt"] > 0)
        {
            let shown = output(Command::new("bpftool").args([
                "--json",
                "prog",
                "show",
                "id",
                &id.to_string(),
            ]))?;
            let name = serde_json::from_str::<Value>(&shown)?["name"]
                .as_str()
                .unwrap_or("unnamed")
                .to_owned();
            times.push(ProbeTime {
                name,
                runs: fields["run_cnt"],
                nanoseconds: fields["run_time_ns"],
            });
        }
        times.sort_by_key(|time| std::cmp::Reverse(time.nanoseconds));
        Ok(times)
    }

    /// Returns what an agent says that it lost.
    pub fn stop(&mut self) -> Result<String> {
        let Some(mut agent) = self.0.take().filter(|_| self.1 != Tracer::Mc) else {
            return Ok(String::new());
        };
        Ok(agent.stop()?.rsplit("lost: ").next().unwrap_or_default().trim().replace("nothing", ""))
    }
}

/// The kernel times its BPF programs for as long as this is open.
pub fn time_probes() -> Result<OwnedFd> {
    const BPF_ENABLE_STATS: libc::c_long = 32;
    let run_time = 0_u32;
    // SAFETY: the call reads the one number that it is given.
    let descriptor = unsafe {
        libc::syscall(libc::SYS_bpf, BPF_ENABLE_STATS, &run_time, size_of_val(&run_time))
    };
    ensure!(descriptor >= 0, "cannot time the probes: {}", std::io::Error::last_os_error());
    // SAFETY: it is a new descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}

impl fmt::Display for Tracer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&match self {
            Self::None => "no tracer".into(),
            Self::Borehole { types: Self::FIVE_TYPES, rate } => format!("five types at {rate}"),
            Self::Borehole { types, rate } => format!("{types} at {rate}"),
            Self::Mc => "mc admin trace".into(),
        })
    }
}
