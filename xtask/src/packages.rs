//! The .deb and the .rpm, which hold the same files.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use borehole_tests::{hosts::image::copy, process::output, workspace};

use crate::dist::{self, VERSION, write};

const SUMMARY: &str = "Traces unmodified storage servers from the S3 request to the drive";
const SETTINGS: [&str; 2] = ["/etc/borehole/borehole.toml", "/etc/default/borehole"];
const FILES: [(&str, &str); 6] = [
    ("deploy/borehole.toml", "etc/borehole/borehole.toml"),
    ("deploy/prometheus-rules.yaml", "usr/share/doc/borehole/deploy/prometheus-rules.yaml"),
    ("deploy/borehole.env", "etc/default/borehole"),
    ("deploy/borehole.service", "usr/lib/systemd/system/borehole.service"),
    ("LICENSE", "usr/share/doc/borehole/copyright"),
    ("README.md", "usr/share/doc/borehole/README.md"),
];
const COMPLETIONS: [(&str, &str); 4] = [
    ("bash", "bash-completion/completions/borehole"),
    ("fish", "fish/vendor_completions.d/borehole.fish"),
    ("zsh", "zsh/site-functions/_borehole"),
    ("zsh", "zsh/vendor-completions/_borehole"),
];

pub fn deb(architecture: &str) -> Result<PathBuf> {
    Ok(dist::dir()?.join(format!("borehole_{VERSION}_{architecture}.deb")))
}

pub fn rpm(architecture: &str) -> Result<PathBuf> {
    Ok(dist::dir()?.join(format!("borehole-{VERSION}-1.{}.rpm", dist::processor(architecture))))
}

/// All but the program. `own` is one that runs here.
pub fn stage_shared(root: &Path, own: &Path) -> Result<()> {
    for (from, to) in FILES {
        copy(&workspace().join(from), &root.join(to))?;
    }
    let share = root.join("usr/share");
    for (shell, to) in COMPLETIONS {
        write(&share.join(to), &output(Command::new(own).args(["completions", shell]))?)?;
    }
    let rest = r#"cp -r "$1/docs" "$1/deploy" doc/borehole && mkdir -p man/man1 &&
        "$0" manual-pages man/man1 && gzip -9n man/man1/* && chmod -R u=rwX,go=rX ../.."#;
    output(Command::new("sh").args(["-c", rest]).args([own, workspace()]).current_dir(share))
        .map(drop)
}

pub fn write_both(shared: &Path, architecture: &str) -> Result<()> {
    let dir = tempfile::tempdir()?;
    let root = dir.path().join("root");
    output(Command::new("cp").arg("-a").args([shared, &root]))?;
    copy(&dist::program(architecture)?, &root.join("usr/bin/borehole"))?;
    write_rpm(dir.path(), architecture)?;
    write_deb(&root, architecture)
}

fn script(name: &str) -> Result<String> {
    Ok(fs::read_to_string(workspace().join("deploy/package").join(name))?)
}

fn write_deb(root: &Path, architecture: &str) -> Result<()> {
    let control = format!(
        "Package: borehole\nVersion: {VERSION}\nArchitecture: {architecture}\nSection: admin\n\
        Priority: optional\nMaintainer: The Borehole project\nDescription: {SUMMARY}\n"
    );
    write(&root.join("DEBIAN/control"), &control)?;
    write(&root.join("DEBIAN/conffiles"), &(SETTINGS.join("\n") + "\n"))?;
    for name in ["postinst", "prerm", "postrm"] {
        let path = root.join("DEBIAN").join(name);
        write(&path, &script(name)?)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
    }
    let mut build = Command::new("dpkg-deb");
    output(build.args(["--root-owner-group", "-Zxz", "--build"]).arg(root).arg(deb(architecture)?))
        .map(drop)
}

fn write_rpm(dir: &Path, architecture: &str) -> Result<()> {
    let (after, before, [toml, flags]) = (script("postinst")?, script("prerm")?, SETTINGS);
    let completions = COMPLETIONS.map(|(_, path)| format!("/usr/share/{path}\n")).concat();
    let spec = format!(
        "Name: borehole\nVersion: {VERSION}\nRelease: 1\nSummary: {SUMMARY}\nLicense: Apache-2.0\nAutoReqProv: no\n\
        %define __os_install_post %{{nil}}\n%define debug_package %{{nil}}\n%define _build_id_links none\n\
        %description\n{SUMMARY}\n%install\ncp -a %{{_topdir}}/root/. %{{buildroot}}\n%post\n{after}%preun\n{before}\
        %files\n%dir /etc/borehole\n%config(noreplace) {toml}\n%config(noreplace) {flags}\n/usr/bin/borehole\n\
        /usr/lib/systemd/system/borehole.service\n%doc /usr/share/doc/borehole\n/usr/share/man/man1/*\n{completions}"
    );
    write(&dir.join("borehole.spec"), &spec)?;
    let (mut build, processor) = (Command::new("rpmbuild"), dist::processor(architecture));
    build.args(["-bb", "borehole.spec", "--target", processor, "--define", "_buildhost localhost"]);
    output(build.args(["--define", &format!("_topdir {}", dir.display())]).current_dir(dir))?;
    let to = rpm(architecture)?;
    copy(&dir.join("RPMS").join(processor).join(to.file_name().unwrap_or_default()), &to)
}
