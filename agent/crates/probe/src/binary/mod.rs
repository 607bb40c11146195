//! Reads what tracing needs from an executable. For Go, stripped or not, that is only the metadata
//! that its own runtime depends on. The file is untrusted: every read is checked and bounded.

mod call_sites;
mod code_map;
mod frame;
mod functions;
#[cfg(any(test, feature = "testing"))]
pub mod fuzz;
mod go_probes;
mod grid;
mod grpc;
mod identity;
mod image;
mod module;
mod names;
pub mod openssl;
mod returns;
pub(crate) mod rocksdb;
pub(crate) mod rustls;
mod scheduler;
mod site;
mod sites;
pub mod tokio;
mod types;
mod version;

use std::fs::File;

use borehole_common::maps::GoLayout;
use borehole_model::profile::{self, Profile};
pub use code_map::CodeMap;
use functions::Functions;
use go_probes::SiteFinder;
pub use identity::FileIdentity;
use image::Image;
use module::Module;
pub use names::Names;
pub use scheduler::jvm_probes;
pub use site::Site;
pub use sites::{Missing, Probes, Purpose, Sites};
use types::Types;

#[derive(Debug, thiserror::Error)]
pub enum BinaryError {
    #[error("it is not a 64-bit program for this machine")]
    Foreign,
    #[error("its executable cannot be read")]
    Unreadable,
    #[error("it is not built with Go")]
    NotGo,
    #[error("it is built with a release of Go other than 1.18 to 1.27")]
    UnsupportedGo,
    #[error("its Go metadata has an unknown layout ({0})")]
    Layout(&'static str),
}

/// Offsets in the Go runtime's structs.
#[derive(Debug)]
pub struct GoRuntime {
    pub g_goid: u32,
    pub g_m: u32,
    pub m_curg: u32,
}

#[derive(Debug)]
pub struct GoProgram {
    /// The entry point as linked, which shows how far a loaded copy was moved.
    pub entry: u64,
    pub profile: Option<&'static Profile>,
    pub version: Option<String>,
    pub runtime: Result<GoRuntime, BinaryError>,
    pub code: CodeMap,
    pub names: Names,
    /// The profile's functions that this program does not have.
    pub unmatched: Vec<&'static str>,
    pub probes: Probes,
    /// Its address is as linked.
    pub layout: GoLayout,
}

impl GoProgram {
    pub fn read(file: &File) -> Result<Self, BinaryError> {
        let image = Image::open(file)?;
        let module = Module::find(&image)?;
        let functions = Functions::read(&image, &module).ok_or(BinaryError::Layout("functions"))?;
        let signs =
            profile::all().iter().filter_map(|profile| profile.recognise.go_function.as_deref());
        let named = functions.find_all(signs.chain(go_probes::functions()));
        let profile = profile::all().iter().find(|profile| {
            profile.recognise.go_function.as_deref().is_some_and(|sign| named.contains_key(sign))
        });
        let map_code =
            || profile.map(|it| CodeMap::build(&image, &module, &functions, &it.frame_rules.0));
        let (types, names, mapped) = std::thread::scope(|scope| {
            let mapping = scope.spawn(map_code);
            (
                Types::read(&image, &module, &named),
                Names::read(&functions),
                mapping.join().ok().flatten(),
            )
        });
        let (types, (code, unmatched)) =
            (types.ok_or(BinaryError::Layout("types"))?, mapped.unwrap_or_default());
        let library = types.library();
        let finder = SiteFinder { image: &image, module: &module, named: &named };
        let probes = go_probes::find(&finder, library, profile);
        let runtime = match (types.runtime(), probes.has(Purpose::Goroutines)) {
            (Some([g_goid, g_m, m_curg]), true) => Ok(GoRuntime { g_goid, g_m, m_curg }),
            (None, _) => Err(BinaryError::Layout("runtime.g")),
            (_, false) => Err(BinaryError::Layout("runtime.newproc")),
        };
        Ok(Self {
            entry: image.entry,
            version: version::read(&image),
            profile,
            runtime,
            code,
            names,
            unmatched,
            probes,
            layout: library.layout,
        })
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

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn what_a_go_program_lacks_is_named_and_an_unknown_release_is_still_known_as_go() {
        let read = |bytes: &[u8]| {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(bytes).unwrap();
            GoProgram::read(&file)
        };
        let mut bytes = fuzz::go_program();
        let probes = read(&bytes).unwrap().probes;
        let pauses = probes.missing.iter().find(|it| it.purpose == Purpose::Pauses).unwrap();
        assert_eq!(pauses.names, ["runtime.startTheWorldWithSema", "runtime.stopTheWorldWithSema"]);
        assert!(probes.has(Purpose::Tls) && !probes.lacks(Purpose::Tls));

        let magic = memchr::memmem::find(&bytes, b"\xf1\xff\xff\xff").unwrap();
        bytes[magic] = 0xfa;
        assert!(matches!(read(&bytes), Err(BinaryError::UnsupportedGo)));
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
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
