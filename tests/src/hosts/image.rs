//! Root file systems with a few programs in them, and OCI images of those. It needs no container engine.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::process::output;

/// Makes the same bytes of the same files.
const TAR: &str = "--create --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --file";

/// Debian's and Go's name for this machine's architecture.
pub const OWN_ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

pub fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.parent().unwrap_or(to))?;
    Ok(fs::copy(from, to).map(drop)?)
}

/// Copies a program to `/usr/bin`, and the libraries that it needs to their own places.
pub fn install(root: &Path, name: &str, program: &Path) -> Result<()> {
    let libraries = output(Command::new("ldd").arg(program)).unwrap_or_default();
    // ldd does not name the loader of a program that needs no library.
    let headers = output(Command::new("readelf").arg("--program-headers").arg(program))?;
    for word in libraries.split_whitespace().chain(headers.split([' ', ']'])) {
        word.strip_prefix('/').map_or(Ok(()), |to| copy(word.as_ref(), &root.join(to)))?;
    }
    copy(program, &root.join("usr/bin").join(name))
}

fn tar(dir: &Path, to: &Path) -> Result<()> {
    let mut names: Vec<_> =
        fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect::<Result<_>>()?;
    names.sort();
    output(Command::new("tar").args(TAR.split(' ')).arg(to).arg("-C").arg(dir).args(names))
        .map(drop)
}

pub struct Image<'a> {
    /// With its tag.
    pub name: &'a str,
    pub architecture: &'a str,
    pub root: PathBuf,
    pub entry_point: &'a [&'a str],
}

impl Image<'_> {
    /// An archive that containerd, Podman and Docker load.
    pub fn write(&self, to: &Path) -> Result<()> {
        let dir = tempfile::tempdir()?;
        fs::create_dir_all(dir.path().join("blobs/sha256"))?;
        let add = |kind: &str, bytes: &[u8]| -> Result<(Value, String)> {
            let (kind, hash) = (format!("application/vnd.oci.image.{kind}"), Sha256::digest(bytes));
            let path = format!("blobs/sha256/{hash:x}");
            fs::write(dir.path().join(&path), bytes)?;
            Ok((
                json!({ "mediaType": kind, "digest": format!("sha256:{hash:x}"), "size": bytes.len() }),
                path,
            ))
        };
        tar(&self.root, to)?;
        let (layer, layer_path) = add("layer.v1.tar", &fs::read(to)?)?;
        let settings = json!({
            "architecture": self.architecture,
            "os": "linux",
            "config": { "Entrypoint": self.entry_point, "Env": ["PATH=/usr/bin"] },
            "rootfs": { "type": "layers", "diff_ids": [layer["digest"]] },
        });
        let (settings, settings_path) = add("config.v1+json", settings.to_string().as_bytes())?;
        let kind = "application/vnd.oci.image.manifest.v1+json";
        let manifest =
            json!({ "schemaVersion": 2, "mediaType": kind, "config": settings, "layers": [layer] });
        let (mut manifest, _) = add("manifest.v1+json", manifest.to_string().as_bytes())?;
        manifest["platform"] = json!({ "architecture": self.architecture, "os": "linux" });
        manifest["annotations"] = json!({
            "io.containerd.image.name": self.name,
            "org.opencontainers.image.ref.name": self.name,
        });
        let for_docker =
            json!([{ "Config": settings_path, "RepoTags": [self.name], "Layers": [layer_path] }]);
        for (name, content) in [
            ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
            ("index.json", json!({ "schemaVersion": 2, "manifests": [manifest] })),
            ("manifest.json", for_docker),
        ] {
            fs::write(dir.path().join(name), content.to_string())?;
        }
        tar(dir.path(), to)
    }
}

/// An image of one program of this machine's.
pub fn of_program(name: &str, program: &Path, entry_point: &[&str], to: &Path) -> Result<()> {
    let root = tempfile::tempdir()?;
    install(root.path(), entry_point[0], program)?;
    Image { name, architecture: OWN_ARCHITECTURE, root: root.path().into(), entry_point }.write(to)
}
