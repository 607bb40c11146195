//! Runs programs from Maven Central that are set up the way Hadoop is.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};

use crate::{
    process::{run_quietly, wrapped},
    tools,
};

/// `artifact` is `group:name:version`. `versions` names the same way a list of versions to follow.
pub fn class_path(artifact: &str, versions: Option<&str>) -> Result<String> {
    let dependency = |named: &str, more: &str| {
        let tags = ["groupId", "artifactId", "version"].into_iter().zip(named.split(':'));
        let tags: String = tags.map(|(tag, value)| format!("<{tag}>{value}</{tag}>")).collect();
        format!("<dependencies><dependency>{tags}{more}</dependency></dependencies>")
    };
    let dir = tools::cached(&artifact.replace(':', "-"), |dir| {
        let maven = tools::on_path("mvn").context("install Maven and Java 17")?;
        let managed = versions.map(|it| dependency(it, "<type>pom</type><scope>import</scope>"));
        let project = format!(
            "<project><modelVersion>4.0.0</modelVersion>\
             <groupId>rig</groupId><artifactId>rig</artifactId><version>1</version>\
             <dependencyManagement>{}</dependencyManagement>{}</project>",
            managed.unwrap_or_default(),
            dependency(artifact, "")
        );
        fs::create_dir_all(dir)?;
        fs::write(dir.join("pom.xml"), project)?;
        let goal = "--batch-mode --quiet dependency:build-classpath -DincludeScope=runtime -Dmdep.outputFile=class-path";
        let jars = format!("-Dmaven.repo.local={}", tools::cache()?.join("maven").display());
        run_quietly(Command::new(maven).args(goal.split(' ')).arg(jars).current_dir(dir))
    })?;
    Ok(fs::read_to_string(dir.join("class-path"))?)
}

/// `settings` are `name=value` words. A later one replaces an earlier.
pub fn write_settings(file: &Path, settings: &str) -> Result<()> {
    let property =
        |(name, value)| format!("<property><name>{name}</name><value>{value}</value></property>\n");
    let pairs = settings.split_whitespace().filter_map(|pair| pair.split_once('='));
    fs::create_dir_all(file.parent().context("no directory")?)?;
    Ok(fs::write(
        file,
        format!("<configuration>\n{}</configuration>\n", pairs.map(property).collect::<String>()),
    )?)
}

/// A JVM that takes its settings from `home`, logs to standard error, and audits to `audit.log`.
pub fn command(
    wrapper: &[String],
    home: &Path,
    class_path: &str,
    main_class: &str,
) -> Result<Command> {
    let log = "log4j.rootLogger=INFO,log\nlog4j.appender.log=org.apache.log4j.ConsoleAppender\n\
        log4j.appender.log.target=System.err\nlog4j.appender.log.layout=org.apache.log4j.SimpleLayout\n";
    let audit = "rootLogger.level=INFO\nrootLogger.appenderRef.audit.ref=audit\nappender.audit.type=File\n\
        appender.audit.name=audit\nappender.audit.fileName=audit.log\n";
    fs::write(home.join("log4j.properties"), log)?;
    fs::write(home.join("log4j2.properties"), audit)?;
    // Counters are served from a cache that lasts this many seconds.
    fs::write(home.join("hadoop-metrics2.properties"), "*.period=1\n")?;
    let opened = [
        "java.base/java.nio",
        "java.base/java.lang",
        "java.base/java.lang.reflect",
        "java.management/com.sun.jmx.mbeanserver",
    ];
    let mut command = wrapped(wrapper, "java");
    command
        .current_dir(home)
        // These make it start fast on a small machine.
        .args(["-Xmx768m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"])
        .args(opened.map(|package| format!("--add-opens={package}=ALL-UNNAMED")))
        .arg("-Dorg.apache.ratis.thirdparty.io.netty.tryReflectionSetAccessible=true")
        .args([
            "-Dlog4j.configuration=file:log4j.properties",
            "-Dlog4j.configurationFile=log4j2.properties",
        ])
        .arg(format!("-Djava.io.tmpdir={}", home.display()))
        .env("CLASSPATH", format!("{}:{class_path}", home.display()))
        .arg(main_class);
    Ok(command)
}
