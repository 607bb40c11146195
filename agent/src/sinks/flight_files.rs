//! The directory of the flight recorder's files, kept within its caps.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::PathBuf,
    time::SystemTime,
};

use super::file_name;

const KIND: &str = "flight";
/// A file has its name only once it is whole.
const DRAFT: &str = ".flight-draft";

pub struct DumpDirectory {
    pub dir: PathBuf,
    pub max_files: usize,
    pub max_bytes: u64,
}

impl DumpDirectory {
    /// Adds the file that `fill` writes. Old files make way only once the new one is whole.
    pub fn add(&self, fill: impl FnOnce(File) -> io::Result<()>) -> io::Result<PathBuf> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        let mut older = self.newest_first()?;
        let name = file_name(KIND, humantime::format_rfc3339_millis(SystemTime::now()));
        let (draft, path) = (self.dir.join(DRAFT), self.dir.join(name));
        let _ = fs::remove_file(&draft);
        let file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        let saved = fill(file).and_then(|()| fs::rename(&draft, &path));
        saved.inspect_err(|_| _ = fs::remove_file(&draft))?;
        let size = fs::metadata(&path)?.len();
        let used = |files: &[(_, _, u64)]| files.iter().map(|(.., size)| size).sum::<u64>();
        while (older.len() >= self.max_files || used(&older) + size > self.max_bytes)
            && let Some((_, oldest, _)) = older.pop()
        {
            if let Err(error) = fs::remove_file(&oldest) {
                log::warn!("cannot remove the old flight file {oldest:?}: {error}");
            }
        }
        Ok(path)
    }

    fn newest_first(&self) -> io::Result<Vec<(SystemTime, PathBuf, u64)>> {
        let own = |entry: fs::DirEntry| {
            let name = entry.file_name();
            name.to_str()?.strip_prefix(KIND)?.strip_prefix('-')?.strip_suffix("Z.jsonl.gz")?;
            let file = entry.metadata().ok().filter(fs::Metadata::is_file)?;
            Some((file.modified().ok()?, entry.path(), file.len()))
        };
        let mut files: Vec<_> = fs::read_dir(&self.dir)?.flatten().filter_map(own).collect();
        files.sort_by(|one, other| other.cmp(one));
        Ok(files)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn only_its_own_oldest_files_make_room_and_a_failed_one_changes_nothing() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("flight-kept.jsonl.gz"), [0; 500]).unwrap();
        let directory = DumpDirectory { dir: dir.path().into(), max_files: 3, max_bytes: 100 };
        let add = |size: u64| {
            std::thread::sleep(std::time::Duration::from_millis(2));
            directory.add(|mut file| file.write_all(&vec![0; size as usize])).unwrap();
            directory.newest_first().unwrap().into_iter().map(|(.., size)| size).collect::<Vec<_>>()
        };
        assert_eq!([10, 20, 30, 11, 80].map(add)[3..], [vec![11, 30, 20], vec![80, 11]]);
        assert_eq!(add(1), [1, 80, 11]);
        assert!(directory.add(|_| Err(io::ErrorKind::StorageFull.into())).is_err());
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 4);
    }
}
