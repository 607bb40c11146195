//! HDFS, which shares Ozone's RPC layer.

use anyhow::Result;
use borehole_tests::{agent::capture, process::output, servers::hdfs::Hdfs};

#[test]
fn a_name_nodes_calls_have_their_methods_names_and_exceptions() -> Result<()> {
    let _turn = crate::turn();
    let hdfs = Hdfs::start()?;
    let spans = capture(hdfs.name_node.pid(), "", || {
        output(&mut hdfs.shell("-mkdir -p /folder")?)?;
        let refusal = output(hdfs.shell("-mkdir -p /denied")?.env("HADOOP_USER_NAME", "nobody"));
        assert!(refusal.unwrap_err().to_string().contains("Permission denied"));
        Ok(())
    })?;
    let names = ["service.name", "rpc.method", "rpc.response.status_code"];
    let made =
        spans.all.iter().filter(|span| span.name == "hdfs.mkdirs" && span.served && !span.failed);
    let start = "hdfs.mkdirs NameNode org.apache.hadoop.hdfs.protocol.ClientProtocol/mkdirs";
    assert_eq!(
        made.map(|span| span.line(&names)).collect::<Vec<_>>(),
        [
            format!("{start} SUCCESS"),
            format!("{start} org.apache.hadoop.security.AccessControlException")
        ]
    );
    assert!(spans.of_type("OS").any(|span| span.get("file.path").contains("edits_inprogress")));
    Ok(())
}
