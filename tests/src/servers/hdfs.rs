//! A real HDFS NameNode, and its shell. It listens on fixed ports, so starting it gives the calling
//! thread a network of its own.

use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::{
    process::{Running, isolate_network, output},
    servers::java,
};

const VERSION: &str = "3.4.3";
const NAME_NODE: &str = "org.apache.hadoop.hdfs.server.namenode.NameNode";

pub fn class_path() -> Result<String> {
    let of = |artifact| java::class_path(&format!("org.apache.hadoop:{artifact}:{VERSION}"), None);
    Ok([of("hadoop-hdfs")?, of("hadoop-common")?, of("hadoop-client")?].join(":"))
}

pub struct Hdfs {
    pub name_node: Running,
    home: TempDir,
}

impl Hdfs {
    pub fn start() -> Result<Self> {
        let (class_path, home) = (class_path()?, tempfile::tempdir()?);
        isolate_network()?;
        let settings =
            format!("fs.defaultFS=hdfs://127.0.0.1:8020 hadoop.tmp.dir={}", home.path().display());
        java::write_settings(&home.path().join("core-site.xml"), &settings)?;
        // The jar lacks the web pages, which the NameNode will not start without.
        std::fs::create_dir_all(home.path().join("webapps/hdfs"))?;
        output(java::command(&[], home.path(), &class_path, NAME_NODE)?.arg("-format"))?;
        let mut name_node =
            Running::start(&mut java::command(&[], home.path(), &class_path, NAME_NODE)?)?;
        name_node.wait_until("the NameNode was ready", |it| {
            it.stderr().contains("Quota initialization completed")
        })?;
        Ok(Self { name_node, home })
    }

    /// `hdfs dfs`, with `arguments` split at spaces.
    pub fn shell(&self, arguments: &str) -> Result<Command> {
        let mut command =
            java::command(&[], self.home.path(), &class_path()?, "org.apache.hadoop.fs.FsShell")?;
        command.args(arguments.split_whitespace());
        Ok(command)
    }
}
