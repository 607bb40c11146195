//! What a product's paths mean.

use serde::Deserialize;

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Paths {
    /// What follows the root of every drive. A directory of that name holds the product's own objects.
    pub drive_marker: Option<String>,
    /// The file that each object has, at `DRIVE/BUCKET/KEY/`.
    pub object_file: Option<String>,
    /// Directories in the marker that hold no objects.
    pub scratch: Vec<String>,
    /// Names that are the product's own, and so survive redaction. `*` stands for digits.
    pub own_names: Vec<String>,
    /// These four are names with a `*` for digits, which for a block are its id.
    block_file: Option<String>,
    raft_log: Option<String>,
    write_ahead_log: Option<String>,
    table_file: Option<String>,
    /// Directories in which the first number in an entry's name is a container's id. `*` stands for digits.
    container_parents: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FileRole {
    Block(u64),
    RaftLog,
    WriteAheadLog,
    Table,
}

fn number_in(name: &str, pattern: &str) -> Option<u64> {
    let (before, after) = pattern.split_once('*')?;
    let digits = name.strip_prefix(before)?.strip_suffix(after)?;
    digits.parse().ok().filter(|_| !digits.starts_with('+'))
}

impl Paths {
    /// The bucket and key that a path below a drive stands for.
    pub fn object_at<'a>(&self, path: &'a str) -> Option<(&'a str, &'a str)> {
        let dir = path.strip_suffix(self.object_file.as_deref()?)?.strip_suffix('/')?;
        let (bucket, key) = dir.trim_start_matches('/').split_once('/')?;
        let is_scratch = self.scratch.iter().any(|dir| key.split('/').next() == Some(dir));
        (!(self.is_own_bucket(bucket) && is_scratch)).then_some((bucket, key))
    }

    pub fn is_own_bucket(&self, bucket: &str) -> bool {
        self.drive_marker.as_deref() == Some(bucket)
    }

    /// The shortest start of a path that the marker follows.
    pub fn drive_of<'a>(&self, path: &'a str) -> Option<&'a str> {
        let marker = self.drive_marker.as_deref()?;
        let is_marked = |rest: &str| match marker.strip_suffix('*') {
            Some(start) => rest.starts_with(start),
            None => {
                rest.strip_prefix(marker).is_some_and(|it| it.is_empty() || it.starts_with('/'))
            }
        };
        let mut ends = path.match_indices('/').map(|(at, _)| at).skip(1);
        ends.find(|end| is_marked(&path[end + 1..])).map(|end| &path[..end])
    }

    pub fn role_of(&self, path: &str) -> Option<FileRole> {
        let number = |pattern: &Option<String>| {
            let pattern = pattern.as_deref()?;
            number_in(path.rsplit('/').next()?, pattern)
        };
        (number(&self.block_file).map(FileRole::Block))
            .or_else(|| number(&self.raft_log).map(|_| FileRole::RaftLog))
            .or_else(|| number(&self.write_ahead_log).map(|_| FileRole::WriteAheadLog))
            .or_else(|| number(&self.table_file).map(|_| FileRole::Table))
    }

    /// The container that a path is a part or a copy of.
    pub fn container_at(&self, path: &str) -> Option<u64> {
        let is_parent = |name: &str| {
            self.container_parents.iter().any(|it| it == name || number_in(name, it).is_some())
        };
        let entry = path.split('/').skip_while(|name| !is_parent(name)).nth(1)?;
        entry.split(|it: char| !it.is_ascii_digit()).find(|it| !it.is_empty())?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::all;

    #[test]
    fn only_an_objects_own_file_names_it() {
        let at = |path| all()[0].paths.object_at(path);
        assert_eq!(at("/b/tmp/k/xl.meta"), Some(("b", "tmp/k")));
        assert_eq!(
            at("/.minio.sys/config/config.json/xl.meta"),
            Some((".minio.sys", "config/config.json"))
        );
        assert_eq!(
            ["/.minio.sys/tmp/1/xl.meta", "/b/k/1/part.1", "/b/xl.meta", "/b/k/myxl.meta"].map(at),
            [None; 4]
        );
    }

    #[test]
    fn a_container_is_known_by_its_directory_and_by_its_archive() {
        let paths = [
            "/d/hdds/CID-7/current/containerDir0/12/chunks/5.block",
            "/d/hdds/CID-7/tmp/container-copy/container-12-4b1e.tar",
            "/d/hdds/CID-7/tmp/container-copy/12/metadata",
            "/d/hdds/CID-7/current/containerDir0",
        ];
        let found = paths.map(|path| all()[1].paths.container_at(path));
        assert_eq!(found, [Some(12), Some(12), Some(12), None]);
    }

    #[test]
    fn a_drive_ends_at_a_whole_marker_and_a_file_is_known_by_its_name() {
        let [minio, ozone] = [0, 1].map(|index| &all()[index].paths);
        assert_eq!(minio.drive_of("/d1/.minio.system/b/.minio.sys/k"), Some("/d1/.minio.system/b"));
        assert_eq!(ozone.drive_of("/data/hdds/disk1/hdds/CID-7/current"), Some("/data/hdds/disk1"));
        assert_eq!(
            ["/c/17.block", "/r/log_inprogress_0", "/db/000004.log", "/audit.log"]
                .map(|path| ozone.role_of(path)),
            [
                Some(FileRole::Block(17)),
                Some(FileRole::RaftLog),
                Some(FileRole::WriteAheadLog),
                None
            ]
        );
    }
}
