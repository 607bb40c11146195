//! The file that `record` leaves, however it ends.

use std::{fs, os::unix::fs::MetadataExt, process::Command};

use anyhow::Result;
use borehole_tests::{
    agent::{self, Agent},
    clients::terminal::Terminal,
    process::{Running, Signal, bystander, output, wait_for},
    recording::{Recording, spans_in},
    servers::minio::Minio,
};

use crate::errors::assert_one_line;

/// Uploads until the recorder ends by itself.
fn load_until_end(minio: &Minio, agent: &mut Agent) -> Result<Option<i32>> {
    wait_for("the recorder to end", || {
        minio.put("load", 300_000)?;
        Ok(agent.0.stderr().contains("recorded ").then_some(()))
    })?;
    Ok(agent.0.wait()?.code())
}

#[test]
fn a_recording_is_private_and_describes_itself() -> Result<()> {
    let (minio, recording) = (Minio::start()?, Recording::reserve()?);
    let arguments = "--type S3,internal --duration 3s --bucket photos --redact bucket";
    let mut agent = recording.start(minio.pid(), arguments)?;
    (0..5).try_for_each(|index| minio.put(&format!("key-{index}"), 10))?;
    assert!(agent.0.wait()?.success());

    let (log, text) = (agent.0.stderr(), recording.text()?);
    assert!(log.contains(" left, ") && log.contains("recorded 5 spans in 0:03"), "{log}");
    assert!(log.contains("5 traces") && log.contains("lost: nothing"), "{log}");
    assert_eq!(fs::metadata(&recording.path)?.mode() & 0o777, 0o600);
    assert_eq!(recording.spans()?.of_type("S3").count(), 5);
    assert!(!text.contains("photos") && text.contains("borehole.lost.ring_full"), "{text}");
    let file = &recording.analyze("")?["files"][0];
    assert_eq!(file["host"], output(Command::new("uname").arg("-n"))?.trim());
    assert_eq!((&file["format"], &file["end"]), (&1.into(), &"stopped".into()));
    assert_eq!([&file["settings"]["type"], &file["settings"]["duration"]], ["S3,internal", "3s"]);
    Ok(())
}

#[test]
fn a_file_is_replaced_only_with_force_and_only_by_a_recording() -> Result<()> {
    let (process, recording) = (bystander()?, Recording::reserve()?);
    fs::write(&recording.path, "precious")?;
    let record = format!("record -o {recording} --duration 500ms");
    assert_one_line(&[], &format!("{record} --pid {}", process.pid()), 2, &["exists", "--force"])?;
    assert_one_line(&[], &format!("{record} --force --max-size 5 --pid 1"), 2, &["100MB"])?;
    let nobody = format!("{record} --force --cgroup /borehole-has-no-such-cgroup");
    assert_eq!(agent::command(&[], &nobody)?.output()?.status.code(), Some(1));
    assert_eq!(fs::read_to_string(&recording.path)?, "precious");
    assert_eq!(fs::read_dir(&recording.dir)?.count(), 1);

    let mut command = agent::command(&[], &format!("{record} --force --pid {}", process.pid()))?;
    output(command.env("SUDO_UID", "4321"))?;
    let written = fs::metadata(&recording.path)?;
    assert_eq!((written.mode() & 0o777, written.uid()), (0o600, 4321));
    assert_eq!(recording.analyze("")?["verdict"], "No finding: the recording holds no requests.");
    Ok(())
}

#[test]
fn ctrl_c_and_kill_9_each_leave_a_whole_file() -> Result<()> {
    let minio = Minio::start()?;
    let [interrupted, killed] = [Recording::reserve()?, Recording::reserve()?];
    let command =
        format!("{} record --pid {} -o {interrupted}", agent::binary()?.display(), minio.pid());
    let (terminal, mut victim) =
        (Terminal::start(&command)?, killed.start(minio.pid(), "--type s3")?);
    terminal.shows("so far, Ctrl-C ends it")?;
    minio.put("before", 10)?;
    wait_for("a flush", || {
        Ok(killed.text().is_ok_and(|text| text.contains("before")).then_some(()))
    })?;
    victim.0.signal(Signal::KILL)?;
    victim.0.wait()?;
    let screen = terminal.press("C-c", "exit 0")?;

    assert!(screen.contains("recorded ") && !screen.contains("so far"), "{screen}");
    for recording in [&interrupted, &killed] {
        assert!(recording.spans()?.request("s3.PutObject", "before").is_some());
    }
    let analysis = killed.analyze("")?;
    assert!(analysis["requests"] == 1 && analysis["warnings"][0].to_string().contains("killed"));
    Ok(())
}

#[test]
fn a_size_limit_and_a_full_disk_each_leave_a_whole_file() -> Result<()> {
    let (minio, limited) = (Minio::start()?, Recording::reserve()?);
    let mut agent = limited.start(minio.pid(), "--max-size 40KB")?;
    assert_eq!(load_until_end(&minio, &mut agent)?, Some(0));
    let (size, analysis) = (fs::metadata(&limited.path)?.len(), limited.analyze("")?);
    assert!((25_000..=40_000).contains(&size) && agent.0.stderr().contains("--max-size"), "{size}");
    assert_eq!(
        (limited.spans()?.dangling(), &analysis["files"][0]["end"]),
        (0, &"max_size".into())
    );
    assert!(analysis["files"][0]["losses"]["file_full"].as_u64() > Some(0));

    // The small file system exists only in the recorder's mount namespace, so it is read there.
    let full = Recording::reserve()?;
    let script = format!(
        "mount -t tmpfs -o size=200k none {} && {} record --drive-users off --pid {} -o {full}; echo exit $? >&2; gzip -dc {full}",
        full.dir.path().display(),
        agent::binary()?.display(),
        minio.pid()
    );
    let mut agent =
        Agent(Running::start(Command::new("unshare").args(["--mount", "sh", "-c", &script]))?);
    agent.await_tracing(1)?;
    assert_eq!(load_until_end(&minio, &mut agent)?, Some(0), "gzip found the file damaged");
    let (log, spans) = (agent.0.stderr(), spans_in(&agent.0.stdout())?);
    assert!(
        log.contains("No space left") && log.contains("file_full=") && log.contains("exit 1"),
        "{log}"
    );
    assert!(log.replace(',', "").contains(&format!("recorded {} spans", spans.all.len())), "{log}");
    assert!(spans.of_type("S3").count() > 0);
    Ok(())
}

#[test]
fn a_hangup_ends_a_recording_whole_unless_nohup_has_it_ignored() -> Result<()> {
    let (minio, [plain, protected]) =
        (Minio::start()?, [Recording::reserve()?, Recording::reserve()?]);
    let record = format!("record --pid {} --type s3 -o {protected}", minio.pid());
    let mut survivor = Agent(Running::start(&mut agent::command(&["nohup".into()], &record)?)?);
    // The tests themselves may run under nohup.
    let with_hangups = ["env".into(), "--default-signal=HUP".into()];
    let record = format!("record --pid {} --type s3 -o {plain}", minio.pid());
    let mut agent = Agent(Running::start(&mut agent::command(&with_hangups, &record)?)?);
    agent.await_tracing(1)?;
    survivor.await_tracing(1)?;
    minio.put("before", 1)?;
    [&agent, &survivor].iter().try_for_each(|it| it.0.signal(Signal::HUP))?;
    assert!(agent.0.wait()?.success());
    survivor.stop_after(|| minio.put("after", 1))?;
    for (recording, requests) in [(plain, 1), (protected, 2)] {
        let analysis = recording.analyze("")?;
        assert!(analysis["files"][0]["end"] == "stopped" && analysis["requests"] == requests);
    }
    Ok(())
}
