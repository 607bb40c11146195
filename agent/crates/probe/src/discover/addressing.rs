//! Finds a server's domains and its S3 port in its flags, its config file and its environment.
//! What cannot be read is marked as unknown, so that redaction can fail closed.

use std::{
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use borehole_model::{
    domains::{Domain, Domains},
    profile::{Addressing, ConfigFormat, Profile, Setting},
    text,
};
use rustix::time::{ClockId, clock_gettime};

use super::{
    config_file::{self, Lookup},
    procfs::Process,
};

/// A start script or a container runtime writes files between the fork and the server's start.
const START_MARGIN: Duration = Duration::from_secs(1);
/// The unit of a start time in /proc, on both architectures.
const CLOCK_TICK: Duration = Duration::from_millis(10);
const MAX_CONFIG_FILES: usize = 64;

/// A running server's settings, as far as they can be seen from outside.
pub struct ServerSettings {
    process: Process,
    arguments: Vec<String>,
    addressing: Option<&'static Addressing>,
}

/// A setting's value, and how sure it is that the server has the same.
#[derive(Default)]
struct Reading {
    value: Option<String>,
    is_doubtful: bool,
}

impl ServerSettings {
    pub fn of(process: Process, profile: Option<&'static Profile>) -> Self {
        let addressing = profile.map(|profile| &profile.addressing);
        Self { process, arguments: process.arguments(), addressing }
    }

    /// The server's own domains, and those that the operator has `given`.
    pub fn domains(&self, given: &[String]) -> Domains {
        let domain = |name: &str, is_stale| Domain {
            name: name.trim_matches('.').to_ascii_lowercase(),
            is_stale,
        };
        let given = given.iter().flat_map(|list| text::items(list));
        let mut known: Vec<_> = given.map(|name| domain(name, false)).collect();
        let Some(addressing) = self.addressing else {
            return Domains { known, ..Domains::default() };
        };
        let Reading { value, is_doubtful } = self.read(addressing, &addressing.domains);
        let list = value.unwrap_or_default();
        // Otherwise it refers to something else, as `${name}` and `env://host` do.
        let is_literal =
            list.chars().all(|c| c.is_alphanumeric() || c.is_whitespace() || ",.-_".contains(c));
        let own = text::items(&list).flat_map(str::split_whitespace).filter(|_| is_literal);
        known.extend(own.map(|name| domain(name, is_doubtful)));
        Domains {
            known,
            is_complete: addressing.is_complete && is_literal && !is_doubtful,
            reserved_hosts: &addressing.reserved_hosts,
            reserved_paths: &addressing.reserved_paths,
        }
    }

    pub fn s3_port(&self) -> Option<u16> {
        let addressing = self.addressing?;
        let Reading { value, is_doubtful } = self.read(addressing, &addressing.address);
        let port = value?.rsplit(':').next()?.parse().ok()?;
        (port != 0 && !is_doubtful).then_some(port)
    }

    fn read(&self, addressing: &Addressing, setting: &Setting) -> Reading {
        let is_doubtful = self.flag(setting.unknown_with_flag.as_slice()).is_some();
        if let Some(value) = self.flag(&setting.flags) {
            return Reading { value: Some(value), is_doubtful };
        }
        let in_file = self.in_config_files(addressing, &setting.keys);
        Reading {
            value: (in_file.value.or_else(|| self.variable(&setting.variables)))
                .or_else(|| setting.default.clone()),
            is_doubtful: is_doubtful || in_file.is_doubtful,
        }
    }

    /// The last value of any of these flags, as `--name value` or `--name=value`.
    fn flag(&self, names: &[String]) -> Option<String> {
        self.arguments.iter().enumerate().rev().find_map(|(at, argument)| {
            names.iter().find_map(|name| {
                match argument.trim_start_matches('-').strip_prefix(name)? {
                    "" if argument.starts_with('-') => self.arguments.get(at + 1).cloned(),
                    rest => rest.strip_prefix('=').map(str::to_owned),
                }
            })
        })
    }

    fn variable(&self, names: &[String]) -> Option<String> {
        names.iter().find_map(|name| self.process.variable(name)).filter(|value| !value.is_empty())
    }

    /// The first file that has one of the keys gives the value.
    fn in_config_files(&self, addressing: &Addressing, keys: &[String]) -> Reading {
        if keys.is_empty() {
            return Reading::default();
        }
        let (format, started) = (addressing.config_format, self.started());
        // These servers do not run without a file, so if none is found, it was missed.
        let mut lacks_file = matches!(format, ConfigFormat::Toml | ConfigFormat::Hadoop);
        let mut is_doubtful = false;
        for path in self.config_files(addressing).iter().take(MAX_CONFIG_FILES) {
            let Ok(Lookup { value, file_exists, is_stale }) =
                config_file::look_up(self.process, started, path, format, keys)
            else {
                is_doubtful = true;
                continue;
            };
            is_doubtful |= is_stale;
            lacks_file &= !file_exists;
            if value.is_some() {
                return Reading { value, is_doubtful };
            }
        }
        Reading { value: None, is_doubtful: is_doubtful || lacks_file }
    }

    fn config_files(&self, addressing: &Addressing) -> Vec<PathBuf> {
        let Setting { flags, variables, default, .. } = &addressing.config_file;
        let named = self.flag(flags).or_else(|| self.variable(variables));
        if addressing.config_format != ConfigFormat::Hadoop {
            return named.iter().chain(default).take(1).map(PathBuf::from).collect();
        }
        let class_path = self.flag(&["cp", "classpath", "class-path"].map(String::from));
        let class_path = class_path.or_else(|| self.process.variable("CLASSPATH"));
        let entries = class_path.iter().flat_map(|list| list.split(':'));
        let directories = entries.filter(|entry| !entry.ends_with(".jar") && !entry.ends_with('*'));
        let defaults = default.iter().flat_map(|list| text::items(list)).flat_map(|name| {
            directories.clone().map(move |directory| Path::new(directory).join(name))
        });
        named.iter().map(PathBuf::from).chain(defaults).collect()
    }

    /// A time by which the server had not yet read its files, or had only just.
    fn started(&self) -> SystemTime {
        let age = || {
            let ticks = self.process.started()? as f64;
            let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
            Some(uptime.saturating_sub(CLOCK_TICK.mul_f64(ticks)))
        };
        age().map_or(SystemTime::UNIX_EPOCH, |age| SystemTime::now() - age + START_MARGIN)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        fs::{self, File},
        io::Read,
        process::{Command, Stdio},
    };

    use borehole_model::profile;

    use super::*;

    /// Starts a process in `directory`, with the variables and arguments of a command `line`.
    fn settings_of(product: &str, directory: &Path, line: &str) -> String {
        let (variables, arguments) = line.split_once('|').unwrap();
        let mut process = Command::new("/bin/sh")
            .args(["-ec", "echo; read line", "server"])
            .args(arguments.split_whitespace())
            .env_clear()
            .envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()))
            .current_dir(directory)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        process.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let profile = profile::all().iter().find(|profile| profile.service_name == product);
        let settings = ServerSettings::of(Process(process.id()), profile);
        let (domains, port) = (settings.domains(&[]), settings.s3_port());
        process.wait().unwrap();
        let name = |it: &Domain| format!("{}{}", it.name, if it.is_stale { "?" } else { "" });
        let words = domains.known.iter().map(name);
        let words = words.chain((!domains.is_complete).then(|| "…".into()));
        words.chain(port.map(|port| format!(":{port}"))).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn each_server_has_its_domains_where_it_looks_for_them() {
        let directory = tempfile::tempdir().unwrap();
        let site = |name| {
            format!(
                "<configuration><property><name>{name}</name><value> a.test </value></property></configuration>"
            )
        };
        for (name, text) in [
            (
                "env",
                "MINIO_DOMAIN=old\r\n export MINIO_DOMAIN=\"A.test,b.test\"\r\n#MINIO_DOMAIN=c\r\n",
            ),
            ("other", "MINIO_ROOT_PASSWORD=SECRET"),
            ("garage.toml", "[s3_web]\nroot_domain = '.web'\n[s3_api]\nroot_domain = '.a.test'"),
            ("ceph.conf", "[client.rgw.a]\n  rgw dns name = a.test ; ours\n"),
            ("options", "s3.domainName a.test\n"),
            ("ozone-site.xml", &site("ozone.s3g.domain.name")),
            ("core-site.xml", &site("another.key")),
        ] {
            fs::write(directory.path().join(name), text).unwrap();
        }
        for (product, line, expected) in [
            ("minio", "MINIO_DOMAIN=a.test | --address [::1]:7", "a.test :7"),
            ("minio", "MINIO_DOMAIN=c MINIO_CONFIG_ENV_FILE=env |", "a.test b.test :9000"),
            ("minio", "MINIO_DOMAIN=c MINIO_CONFIG_ENV_FILE=other MINIO_ADDRESS=:7 |", "c :7"),
            ("minio", "MINIO_CONFIG_ENV_FILE=absent | --console-address :1", ":9000"),
            ("minio", "MINIO_DOMAIN=env://user:SECRET@host | --config a.yaml", "…"),
            ("garage", "| -c garage.toml", "a.test"),
            ("garage", "GARAGE_CONFIG_FILE=garage.toml |", "a.test"),
            ("garage", "| --config=absent", "…"),
            ("radosgw", "CEPH_CONF=ceph.conf |", "a.test …"),
            ("radosgw", "| -c ceph.conf --rgw-dns-name=b.test", "b.test …"),
            ("seaweedfs", "| -s3.domainName a.test,b.test", "a.test b.test"),
            ("seaweedfs", "WEED_DOMAINNAME=a.test |", "a.test"),
            ("seaweedfs", "| -options=options", "a.test"),
            ("ozone", "CLASSPATH=a.jar:lib/*:. |", "a.test"),
            ("ozone", "| -cp . --set ozone.s3g.domain.name=b.test", "b.test"),
            ("ozone", "| -cp a.jar", "…"),
            ("unknown", "MINIO_DOMAIN=a.test |", "…"),
        ] {
            assert_eq!(settings_of(product, directory.path(), line), expected, "{product} {line}");
        }
    }

    #[test]
    fn a_file_that_has_changed_or_cannot_be_read_leaves_the_domains_in_doubt() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        fs::write(path("changed"), "MINIO_DOMAIN=a.test").unwrap();
        File::create(path("large")).unwrap().set_len(1 << 30).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, path("pipe"), rustix::fs::Mode::RWXU).unwrap();
        for name in ["changed", "."] {
            let later = SystemTime::now() + Duration::from_secs(3600);
            File::open(path(name)).unwrap().set_modified(later).unwrap();
        }
        let found = ["changed", "removed", "large", "pipe"].map(|name| {
            settings_of("minio", directory.path(), &format!("MINIO_CONFIG_ENV_FILE={name} |"))
        });
        assert_eq!(found, ["a.test? … :9000", "… :9000", "… :9000", "… :9000"]);
    }
}
