//! Block requests that the kernel splits, against what the program that made them was told.

use std::{fs, os::unix::fs::FileExt, process::Command};

use anyhow::Result;
use borehole_tests::{
    hosts::memory_dir::MemoryDir,
    process::{Running, output},
    recording::Recording,
};

const PART: usize = 64 << 10;
const WHOLE: usize = 4 * PART;

struct LoopDevice(String);

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let _ = output(Command::new("losetup").args(["--detach", &self.0]));
    }
}

#[test]
fn a_split_request_is_one_span_that_fails_if_any_part_does() -> Result<()> {
    // The device's file has a hole at its start, and its file system has no room to fill that.
    let (memory, dir) = (MemoryDir::mount()?, tempfile::tempdir()?);
    let (image, input) = (memory.path().join("image"), dir.path().join("input"));
    fs::File::create(&image)?.write_all_at(&[1; 2 * WHOLE - PART], PART as u64)?;
    let size = format!("remount,size={}", 2 * WHOLE - PART);
    output(Command::new("mount").args(["-o", &size]).arg(memory.path()))?;
    let path = output(Command::new("losetup").args(["--find", "--show"]).arg(&image))?;
    let device = LoopDevice(path.trim().into());
    let limit = device.0.replace("/dev/", "/sys/block/") + "/queue/max_sectors_kb";
    let usual = fs::read(&limit)?;
    fs::write(&limit, (PART >> 10).to_string())?;
    output(Command::new("mkfifo").arg(&input))?;

    for (place, succeeds) in [(1, true), (0, false)] {
        let flags =
            format!("of={} bs={WHOLE} seek={place} count=1 iflag=fullblock oflag=direct", device.0);
        let mut dd = Command::new("dd");
        let mut dd =
            Running::start(dd.args(flags.split(' ')).arg(format!("if={}", input.display())))?;
        let recording = Recording::reserve()?;
        let mut agent = recording.start(dd.pid(), "--type os,disk")?;
        fs::write(&input, [2; WHOLE])?;
        assert_eq!(dd.wait()?.success(), succeeds, "{}", dd.stderr());
        assert!(agent.0.wait()?.success() && agent.0.stderr().contains("lost: nothing"));
        let spans = recording.spans()?;
        let writes = spans.named("disk.write").map(|it| (it.number("borehole.bytes"), it.failed));
        assert_eq!(writes.collect::<Vec<_>>(), [(WHOLE as u64, !succeeds)]);
    }
    Ok(fs::write(&limit, usual)?)
}
