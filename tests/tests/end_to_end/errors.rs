//! Mistakes and unfit hosts: each gives one line with its fix.

use anyhow::Result;
use borehole_tests::{
    agent,
    hosts::pid_namespace::PidNamespace,
    process::{bystander, free_port},
};

/// The exit code, standard output and standard error.
pub fn outcome(wrapper: &[&str], arguments: &str) -> Result<(i32, String, String)> {
    let wrapper: Vec<_> = wrapper.iter().map(|word| word.to_string()).collect();
    let done = agent::command(&wrapper, arguments)?.output()?;
    Ok((
        done.status.code().unwrap(),
        String::from_utf8(done.stdout)?,
        String::from_utf8(done.stderr)?,
    ))
}

pub fn assert_one_line(wrapper: &[&str], arguments: &str, code: i32, words: &[&str]) -> Result<()> {
    let (exit, _, said) = outcome(wrapper, arguments)?;
    assert!(
        exit == code && said.lines().count() == 1 && words.iter().all(|word| said.contains(word)),
        "{arguments}: {exit} {said}"
    );
    assert!(!said.contains("SECRET"), "{said}");
    Ok(())
}

#[test]
fn mistakes_in_the_command_exit_2() -> Result<()> {
    let process = bystander()?;
    for (arguments, words) in [
        ("watch --type s3,sotrage", &["sotrage", "storage"][..]),
        ("watch --duration 5", &["30s"]),
        ("watch --port 70000", &["65535"]),
        ("watch --typ s3", &["--type"]),
        ("proxy", &["--endpoint"]),
        ("proxy --endpoint localhost:4318", &["--endpoint", "http://localhost:4318"]),
        ("proxy --endpoint http://me:SECRET@localhost", &["Authorization"]),
        ("proxy --endpoint http://localhost --header SECRET", &["NAME=VALUE"]),
        ("proxy --endpoint http://localhost --protocol thrift", &["grpc"]),
    ] {
        assert_one_line(&[], &format!("{arguments} --pid {}", process.pid()), 2, words)?;
    }
    Ok(())
}

#[test]
fn an_unfit_host_or_a_missing_process_exits_1() -> Result<()> {
    let process = bystander()?;
    let watch = format!("watch --pid {}", process.pid());
    let without_btf = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        r#"mount -t tmpfs none /sys/kernel/btf && exec "$0" "$@""#,
    ];
    let other_btf = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        r#"mount --bind /dev/null /sys/kernel/btf/vmlinux && exec "$0" "$@""#,
    ];
    let unprivileged = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"];
    for (wrapper, words) in [
        (&unprivileged[..], &["CAP_BPF", "sudo"][..]),
        (&without_btf, &["BTF", "5.15"]),
        (&other_btf, &["too old", "5.15"]),
    ] {
        assert_one_line(wrapper, &watch, 1, words)?;
        let (exit, report, _) = outcome(wrapper, &watch.replace("watch", "doctor"))?;
        assert!(
            exit == 1
                && report.lines().any(|line| line.starts_with("FAIL") && line.contains(words[1])),
            "{report}"
        );
    }
    assert_one_line(&["unshare", "--pid", "--fork"], &watch, 1, &["--mount-proc"])?;
    assert_one_line(&[], "watch --pid 4194305", 1, &["no such process", "4194305"])?;
    let missing_file =
        format!("proxy --pid {} --endpoint https://localhost --tls-ca /missing.pem", process.pid());
    assert_one_line(&[], &missing_file, 2, &["/missing.pem", "PEM"])
}

#[test]
fn finding_no_server_or_collector_is_said_with_the_fix() -> Result<()> {
    let namespace = PidNamespace::new()?;
    let inside: Vec<_> = namespace.enter.iter().map(String::as_str).collect();
    let (exit, report, _) =
        outcome(&inside, &format!("doctor --endpoint http://127.0.0.1:{}", free_port()?))?;
    let failures: Vec<_> = report.lines().filter(|line| line.starts_with("FAIL")).collect();
    assert!(
        exit == 1
            && failures.len() == 2
            && failures[0].contains("--pid")
            && failures[1].contains("refused"),
        "{report}"
    );
    let (exit, _, said) = outcome(&inside, "watch --duration 100ms")?;
    assert!(
        exit == 1 && said.starts_with("borehole: warning: no server found (start MinIO"),
        "{said}"
    );
    Ok(())
}
