//! A real Kerberos realm with one principal, which has a key table and a ticket. It listens on a
//! fixed port, so the calling thread needs a network of its own.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};

use crate::{
    process::{Running, output, wait_for},
    tools,
};

/// Hadoop connects from the address in its principal.
pub const PRINCIPAL: &str = "storage/10.9.0.1@RIG.TEST";

/// What makes a program use the realm in `dir`.
pub fn environment(dir: &Path) -> Vec<(&'static str, String)> {
    let (dir, settings) = (dir.display(), dir.join("krb5.conf").display().to_string());
    vec![
        ("JAVA_TOOL_OPTIONS", format!("-Djava.security.krb5.conf={settings}")),
        ("KRB5CCNAME", format!("{dir}/ticket")),
        ("KRB5_KDC_PROFILE", settings.clone()),
        ("KRB5_CONFIG", settings),
    ]
}

/// The key table is `keytab` in `dir`.
pub fn start(dir: &Path) -> Result<Running> {
    let settings = format!(
        "[libdefaults]\ndefault_realm = RIG.TEST\ndns_lookup_kdc = false\nrdns = false\n\
         [realms]\nRIG.TEST = {{\nkdc = 127.0.0.1:88\ndatabase_name = {0}/principals\nkey_stash_file = {0}/stash\n}}\n\
         [logging]\ndefault = STDERR\n",
        dir.display()
    );
    fs::write(dir.join("krb5.conf"), settings)?;
    let command = |program: &str, arguments: &str| {
        let mut command = Command::new(
            tools::on_path(program).context("install krb5-kdc and krb5-admin-server")?,
        );
        command.args(arguments.split(' ')).current_dir(dir).envs(environment(dir));
        anyhow::Ok(command)
    };
    output(&mut command("kdb5_util", "create -s -P rig")?)?;
    output(&mut command("kadmin.local", &format!("addprinc -randkey {PRINCIPAL}"))?)?;
    output(&mut command("kadmin.local", &format!("ktadd -k keytab {PRINCIPAL}"))?)?;
    let centre = Running::start(&mut command("krb5kdc", "-n")?)?;
    let mut login = command("kinit", &format!("-k -t keytab {PRINCIPAL}"))?;
    wait_for("a ticket", || Ok(output(&mut login).ok()))?;
    Ok(centre)
}
