//! One place for a probe, with the bytes that were there when the file was analysed.
//! A probe inside an instruction can crash the server, so those bytes are checked before each use.

use std::{fs::File, os::unix::fs::FileExt};

/// How many bytes are compared on each side of a site. An instruction has at most 15.
const CONTEXT_BYTES: usize = 32;

type Code = [u8; 2 * CONTEXT_BYTES];

#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub file_offset: u64,
    pub hook: u32,
    /// The high half of its cookie.
    pub detail: u32,
    code: Code,
}

impl Site {
    pub fn read(file: &File, file_offset: u64, hook: u32, detail: u32) -> Option<Self> {
        Some(Self { file_offset, hook, detail, code: code_around(file, file_offset)? })
    }

    /// Whether `file` has the bytes here that were analysed. The kernel puts breakpoints in a
    /// process's own copy of a page, so other probes do not show in the file.
    pub fn matches(&self, file: &File) -> bool {
        code_around(file, self.file_offset) == Some(self.code)
    }
}

/// Bytes past the end of the file count as zeros, but the site itself has to be in the file.
fn code_around(file: &File, file_offset: u64) -> Option<Code> {
    let start = file_offset.saturating_sub(CONTEXT_BYTES as u64);
    let mut code = [0; size_of::<Code>()];
    let length = file.read_at(&mut code, start).ok()?;
    (start + length as u64 > file_offset).then_some(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_of_any_byte_near_a_site_is_noticed() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[0x90; 200], 0).unwrap();
        let site = Site::read(&file, 100, 0, 0).unwrap();
        let is_noticed = |at: &u64| {
            file.write_all_at(&[0xc3], *at).unwrap();
            let is_noticed = !site.matches(&file);
            file.write_all_at(&[0x90], *at).unwrap();
            is_noticed
        };
        assert!((0..200).filter(is_noticed).eq(68..132));
        file.set_len(100).unwrap();
        assert!(!site.matches(&file) && Site::read(&file, 100, 0, 0).is_none());
    }
}
