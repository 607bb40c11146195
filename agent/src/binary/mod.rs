//! Reads what tracing needs from a Go executable, stripped or not, using only the metadata that
//! Go's own runtime depends on. The file is untrusted: every read is checked and bounded.

mod code_map;
mod functions;
mod image;
mod module;
mod spawn_site;
mod types;

use std::fs::File;

pub use code_map::CodeMap;
use functions::Functions;
use image::Image;
use module::Module;

use crate::profile::{Marks, PROFILES, Profile};

#[derive(Debug, thiserror::Error)]
pub enum BinaryError {
    #[error("it is not a 64-bit program for this machine")]
    Foreign,
    #[error("its executable cannot be read")]
    Unreadable,
    #[error("it is not built with Go 1.20 or later")]
    NotGo,
    #[error("its Go metadata has an unknown layout ({0})")]
    Layout(&'static str),
}

/// Offsets in the Go runtime's structs, and where it starts goroutines.
#[derive(Debug)]
pub struct GoRuntime {
    pub g_goid: u32,
    pub g_m: u32,
    pub m_curg: u32,
    /// The file offset of the instruction to probe.
    pub spawn_site: u64,
}

#[derive(Debug)]
pub struct GoProgram {
    /// The entry point as linked, which shows how far a loaded copy was moved.
    pub entry: u64,
    pub profile: Option<&'static Profile>,
    pub runtime: Result<GoRuntime, BinaryError>,
    pub code: CodeMap,
    /// The profile's functions that this program does not have.
    pub unmatched: Vec<&'static str>,
}

impl GoProgram {
    pub fn read(file: &File) -> Result<Self, BinaryError> {
        let image = Image::open(file)?;
        let module = Module::find(&image).ok_or(BinaryError::NotGo)?;
        let functions = Functions::read(&image, &module).ok_or(BinaryError::Layout("functions"))?;
        let profile = PROFILES
            .iter()
            .find(|profile| functions.find(&profile.recognise.go_function).is_some());
        let (code, unmatched) = match profile {
            Some(Profile { marks: Marks(marks), .. }) => {
                CodeMap::build(&image, &module, &functions, marks)
            }
            None => Default::default(),
        };
        let spawn_site = spawn_site::find(&image, &functions);
        drop(functions);
        let runtime = types::runtime_offsets(&image, &module)
            .ok_or(BinaryError::Layout("runtime.g"))
            .and_then(|[g_goid, g_m, m_curg]| {
                let spawn_site = spawn_site.ok_or(BinaryError::Layout("runtime.newproc"))?;
                Ok(GoRuntime { g_goid, g_m, m_curg, spawn_site })
            });
        Ok(Self { entry: image.entry, profile, runtime, code, unmatched })
    }
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_program_in_another_language_is_not_taken_for_go() {
        let own = File::open("/proc/self/exe").unwrap();
        assert!(matches!(GoProgram::read(&own), Err(BinaryError::NotGo)));
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn damaged_headers_are_refused(damage in prop::collection::vec((0..1024usize, any::<u8>()), 0..40)) {
            let mut start = [0; 8192];
            std::io::Read::read_exact(&mut File::open("/proc/self/exe")?, &mut start)?;
            for (at, byte) in damage {
                start[at] = byte;
            }
            let mut file = tempfile::tempfile()?;
            file.write_all(&start)?;
            prop_assert!(GoProgram::read(&file).is_err());
        }
    }
}
