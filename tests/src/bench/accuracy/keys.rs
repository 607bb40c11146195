//! Which of the load's objects a path belongs to.

use std::collections::HashMap;

use sha2::{Digest, Sha256};

use crate::servers::minio::Logged;

/// A path's directory names, each of which may stand for an object.
pub struct Keys(HashMap<String, String>);

/// Each request of the load works below a first directory of its own; a multipart upload's share one.
pub fn object_of(request: &Logged) -> &str {
    let name = if request.key.is_empty() { &request.prefix } else { &request.key };
    name.split('/').next().unwrap_or(name)
}

impl Keys {
    pub fn new(log: &[Logged]) -> Self {
        let names = log.iter().flat_map(|request| {
            let object = object_of(request);
            let upload_dir =
                format!("{:x}", Sha256::digest(format!("{}/{}", request.bucket, request.key)));
            [object.to_owned(), format!("{object}__XLDIR__"), upload_dir]
                .map(|name| (name, object.to_owned()))
        });
        Self(names.collect())
    }

    pub fn object_in<'a>(&self, paths: impl IntoIterator<Item = &'a str>) -> Option<&str> {
        paths
            .into_iter()
            .flat_map(|path| path.split(['/', ' ']))
            .find_map(|name| self.0.get(name))
            .map(String::as_str)
    }

    /// An upload is written to a temporary directory, whose name a rename later ties to its object.
    pub fn learn_rename(&mut self, from: &str, to: &str) {
        let temporary =
            from.split_once("/.minio.sys/tmp/").and_then(|(_, rest)| rest.split('/').next());
        if let Some((dir, object)) =
            temporary.filter(|dir| *dir != ".trash").zip(self.object_in([to]))
        {
            self.0.insert(dir.to_owned(), object.to_owned());
        }
    }
}
