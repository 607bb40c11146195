//! Reads a few keys from a traced server's own config file. The file also holds the server's
//! secrets, so nothing else of it is kept or logged.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::fd::AsRawFd,
    path::Path,
    time::SystemTime,
};

use borehole_model::{hadoop_xml, profile::ConfigFormat, text};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::procfs::Process;

const MAX_FILE_SIZE: u64 = 1 << 20;

#[derive(Debug, Default, PartialEq)]
pub struct Lookup {
    pub value: Option<String>,
    pub file_exists: bool,
    /// The file may have been different when the server read it.
    pub is_stale: bool,
}

/// Looks for any of `keys` in the file at `path`, as the process sees that path.
pub fn look_up(
    process: Process,
    started: SystemTime,
    path: &Path,
    format: ConfigFormat,
    keys: &[String],
) -> io::Result<Lookup> {
    let path = fs::read_link(process.path("cwd"))?.join(path);
    let root = File::open(process.path("root"))?;
    // O_PATH opens no device and waits for no pipe, and a link cannot lead out of the process's root.
    let locate = |path: &Path| {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        openat2(&root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT).map(File::from)
    };
    let place = match locate(&path) {
        // The removal of a file changes its directory.
        Err(rustix::io::Errno::NOENT) => {
            let directory = path.ancestors().find_map(|above| locate(above).ok());
            let changed = directory.ok_or(io::ErrorKind::NotFound)?.metadata()?.modified()?;
            return Ok(Lookup { is_stale: changed > started, ..Lookup::default() });
        }
        place => place?,
    };
    let metadata = place.metadata()?;
    if !metadata.is_file() || metadata.len() > MAX_FILE_SIZE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    // The files of /proc have no length, so none is read. Reading some of them has effects.
    let mut bytes = Vec::new();
    let file = File::open(format!("/proc/self/fd/{}", place.as_raw_fd()))?;
    file.take(metadata.len()).read_to_end(&mut bytes)?;
    Ok(Lookup {
        value: value_in(&String::from_utf8_lossy(&bytes), format, keys)?,
        file_exists: true,
        is_stale: metadata.modified()? > started,
    })
}

fn value_in(text: &str, format: ConfigFormat, keys: &[String]) -> io::Result<Option<String>> {
    let is_key = |name: &str| keys.iter().any(|key| key == name);
    let unreadable = || io::Error::from(io::ErrorKind::InvalidData);
    Ok(match format {
        ConfigFormat::Env => text.lines().rev().map(str::trim).find_map(|line| {
            let (name, value) =
                line.strip_prefix("export").unwrap_or(line).trim().split_once('=')?;
            is_key(name).then(|| text::unquote(value).to_owned())
        }),
        // Which sections apply is not known, so the values of all are taken.
        ConfigFormat::Ini => {
            let values = text.lines().filter_map(|line| {
                let line = line.split(['#', ';']).next()?.trim();
                let (name, value) = line.split_once('=').or_else(|| line.split_once([' ', ':']))?;
                let is_key = keys.iter().any(|key| text::fold(key) == text::fold(name));
                is_key.then(|| text::unquote(value).to_owned())
            });
            values.reduce(|all, next| format!("{all},{next}"))
        }
        ConfigFormat::Toml => {
            let table = toml::Value::Table(text.parse().map_err(|_| unreadable())?);
            let at = |key: &String| key.split('.').try_fold(&table, |table, name| table.get(name));
            keys.iter().find_map(|key| Some(at(key)?.as_str()?.to_owned()))
        }
        ConfigFormat::Hadoop => {
            let properties = hadoop_xml::properties(text).map_err(|_| unreadable())?;
            match properties.into_iter().rfind(|property| is_key(property.name.trim())) {
                // The key may be in a file that this one includes.
                None if text.contains(":include") => return Err(unreadable()),
                found => found.map(|property| property.value),
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
        #[test]
        fn no_other_keys_value_is_ever_taken(noise in r#"([ ="'#;\r\n\[<é]|export|key){0,20}"#) {
            use ConfigFormat::*;
            for format in [Env, Ini, Toml, Hadoop] {
                let text = format!("{noise}\npassword='SECRET'\n{noise}");
                let value = value_in(&text, format, &["key".into()]).unwrap_or_default();
                prop_assert!(!value.unwrap_or_default().contains("SECRET"));
            }
        }
    }
}
