//! A hung drive in a cluster: the alert, and then what each command says from another node.

use anyhow::{Result, ensure};
use borehole_tests::{
    agent::Agent,
    bench::alerts::{Fault, SICK_NODE, Site},
    process::{Running, output, turn, wait_for},
};
use serde_json::Value;

#[test]
fn a_hung_drive_raises_one_alert_and_every_command_answers_for_the_whole_cluster() -> Result<()> {
    let _turn = turn();
    let site = Site::start()?;
    let (network, drive) =
        (&site.cluster.network, site.cluster.drive(SICK_NODE).display().to_string());
    let ask = |arguments: &str| output(&mut network.command(&format!("{arguments} --cluster"))?);
    let json = |arguments: &str| {
        anyhow::Ok(serde_json::from_str::<Value>(&ask(&format!("{arguments} --json"))?)?)
    };

    let mut watch = Agent(Running::start(
        &mut network.command("watch --cluster --type s3,internal --prefix watched")?,
    )?);
    watch.await_tracing(4)?;
    site.cluster.put(0, "watched", 1000)?;
    watch.0.wait_until("it drew the upload", |it| {
        it.stdout().contains("─ [node3] internal.RenameData")
    })?;
    ensure!(watch.0.stdout().starts_with("s3.PutObject  photos/watched"), "{}", watch.0.stdout());
    watch.stop()?;

    site.page(Fault::HungDrive, || {
        let mut top = Running::start(&mut network.command("top --cluster --interval 1s")?)?;
        let _upload = site.cluster.start_put(0, "held-up", 1000)?;
        let waiting = format!("waiting for node3, drive {drive}");
        top.wait_until(&waiting, |top| top.stdout().contains(&waiting))
            .map_err(|it| it.context(top.stdout()))?;
        for query in [
            format!(r#"borehole_drive_oldest_call_age_seconds{{mountpoint="{drive}"}} > 5"#),
            r#"borehole_peer_oldest_call_age_seconds{peer="node3"} > 1"#.into(),
            r#"borehole_peer_call_duration_seconds_count{peer="node3"} > 0"#.into(),
        ] {
            wait_for(&query, || site.prometheus.sum(&query))?;
        }
        let status = ask("status")?;
        ensure!(
            status.matches("hang (critical)").count() == 1 && status.matches("3 of 3").count() == 4,
            "{status}"
        );
        Ok(())
    })?;

    let slow = ask("requests --json op:putobject min:5s node:node2 --limit 1")?;
    let slow: Value = serde_json::from_str(&slow)?;
    let shown = json(&format!("show {}", slow["request_id"].as_str().unwrap()))?;
    assert!(shown["trace"]["rows"].to_string().contains("[node3]"), "{shown:#}");
    assert!(
        format!("{} {}", shown["findings"], shown["live_findings"])
            .contains(&format!("node3:{drive}")),
        "{shown:#}"
    );
    let report = json("analyze --since 5m")?;
    assert_eq!(
        report["findings"][0]["subject"],
        format!("node3:{drive}"),
        "{:#}",
        report["findings"]
    );
    assert_eq!(report["files"].as_array().unwrap().len(), 4);
    Ok(())
}
