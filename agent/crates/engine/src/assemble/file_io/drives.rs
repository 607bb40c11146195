//! Which drive a path is on. Drives are learnt from paths that pass through the profile's marker
//! directory, so the agent never touches the server's mounts.

use std::{collections::BTreeSet, rc::Rc};

use borehole_model::profile::Paths;
use foldhash::HashSet;

const MAX_DRIVES: usize = 4096;

pub struct Drives {
    paths: Option<&'static Paths>,
    roots: HashSet<Rc<str>>,
    /// Of the roots. There are few, so a path is looked up once or twice.
    lengths: BTreeSet<usize>,
}

impl Drives {
    pub fn new(paths: Option<&'static Paths>) -> Self {
        Self { paths, roots: HashSet::default(), lengths: BTreeSet::new() }
    }

    /// A known root wins, so a key that holds the marker's name cannot pass for a drive.
    pub fn of(&mut self, path: &str) -> Option<Rc<str>> {
        let paths = self.paths.filter(|_| path.starts_with('/'))?;
        let is_end = |at: &usize| path.as_bytes().get(*at).is_none_or(|byte| *byte == b'/');
        let mut ends = self.lengths.range(..=path.len()).copied().filter(is_end);
        if let Some(known) = ends.find_map(|end| self.roots.get(&path[..end])) {
            return Some(known.clone());
        }
        let root = Rc::<str>::from(paths.drive_of(path).filter(|_| self.roots.len() < MAX_DRIVES)?);
        self.roots.insert(root.clone());
        self.lengths.insert(root.len());
        Some(root)
    }
}
