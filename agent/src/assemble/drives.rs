//! Which drive a path is on. Drives are learnt from paths that pass through the profile's marker
//! folder, so the agent never touches the server's mounts.

use std::{collections::HashSet, rc::Rc};

const MOST_DRIVES: usize = 4096;

pub struct Drives {
    marker: Option<&'static str>,
    roots: HashSet<Rc<str>>,
}

impl Drives {
    pub fn new(marker: Option<&'static str>) -> Self {
        Self { marker, roots: HashSet::new() }
    }

    /// The shortest root wins, so a key that holds the marker's name cannot pass for a drive.
    pub fn of(&mut self, path: &str) -> Option<Rc<str>> {
        let marker = self.marker.filter(|_| path.starts_with('/'))?;
        let ends = path.match_indices('/').map(|(at, _)| at).skip(1).chain([path.len()]);
        for (root, rest) in ends.map(|end| path.split_at(end)) {
            if let Some(known) = self.roots.get(root) {
                return Some(known.clone());
            }
            if rest.split('/').nth(1) == Some(marker) && self.roots.len() < MOST_DRIVES {
                let root = Rc::<str>::from(root);
                self.roots.insert(root.clone());
                return Some(root);
            }
        }
        None
    }
}
