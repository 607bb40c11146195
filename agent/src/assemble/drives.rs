//! Which drive a path is on. Drives are learnt from paths that pass through the profile's marker
//! folder, so the agent never touches the server's mounts.

use std::{collections::HashSet, rc::Rc};

use crate::profile::Paths;

const MOST_DRIVES: usize = 4096;

pub struct Drives {
    paths: Option<&'static Paths>,
    roots: HashSet<Rc<str>>,
}

impl Drives {
    pub fn new(paths: Option<&'static Paths>) -> Self {
        Self { paths, roots: HashSet::new() }
    }

    /// A known root wins, so a key that holds the marker's name cannot pass for a drive.
    pub fn of(&mut self, path: &str) -> Option<Rc<str>> {
        let paths = self.paths.filter(|_| path.starts_with('/'))?;
        let mut ends = path.match_indices('/').map(|(at, _)| at).skip(1).chain([path.len()]);
        if let Some(known) = ends.find_map(|end| self.roots.get(&path[..end])) {
            return Some(known.clone());
        }
        let root =
            Rc::<str>::from(paths.drive_of(path).filter(|_| self.roots.len() < MOST_DRIVES)?);
        self.roots.insert(root.clone());
        Some(root)
    }
}
