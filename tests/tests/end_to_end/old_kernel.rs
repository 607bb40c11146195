//! The same binary on Linux 6.1, where the clock can also be stepped without harm.

use anyhow::Result;
use borehole_tests::{
    agent,
    hosts::{vm, vm_minio},
    process::{bystander, output},
    tools,
};

const SLOWER_FORM: &str = "in their slower form";

#[test]
fn linux_6_1_verifies_the_probes_and_traces_minio_across_a_clock_step() -> Result<()> {
    let programs = [agent::binary()?, tools::minio()?, tools::mc()?];
    let verdict = vm_minio::check(vm::OLDEST, programs, false)?;
    let verified: u32 =
        verdict.split("at most ").nth(1).unwrap().split(' ').next().unwrap().parse()?;
    assert!(
        verdict.contains("Linux 6.1.") && verified < 200_000,
        "the kernel's limit is a million: {verdict}"
    );
    assert!(verdict.contains(SLOWER_FORM), "{verdict}");
    Ok(())
}

#[test]
fn the_faster_probes_are_used_wherever_the_kernel_has_their_instructions() -> Result<()> {
    let types = std::fs::read("/sys/kernel/btf/vmlinux")?;
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let version: Vec<u32> = release.split(['.', '-']).map_while(|it| it.parse().ok()).collect();
    let is_backported = String::from_utf8_lossy(&types).contains("may_goto_depth");
    let has_them = version >= vec![6, 9] || is_backported;
    let process = bystander()?;
    let said = output(&mut agent::command(&[], &format!("doctor --pid {}", process.pid()))?)?;
    assert_eq!(said.contains(SLOWER_FORM), !has_them, "{said}");
    Ok(())
}
