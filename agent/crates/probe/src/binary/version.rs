//! The version of a Go program, from the build information that the linker leaves in it.

use super::image::Image;

const MAGIC: &[u8] = b"\xff Go buildinf:";
/// The information is at the start of a writable segment, and lists every dependency.
const SEARCHED_BYTES: u64 = 256 << 10;
const MAX_VERSION_LENGTH: usize = 64;

pub fn read(image: &Image) -> Option<String> {
    image.writable().take(4).find_map(|segment| {
        let bytes = image.read_up_to(segment.start, SEARCHED_BYTES)?;
        parse(&String::from_utf8_lossy(&bytes[memchr::memmem::find(&bytes, MAGIC)?..]))
    })
}

/// The main module's version, or else its commit.
fn parse(information: &str) -> Option<String> {
    let field = |start: &str| information.lines().find_map(|line| line.strip_prefix(start));
    let module = field("mod\t").and_then(|rest| rest.split('\t').nth(1));
    let commit = || {
        let (revision, time) = (field("build\tvcs.revision=")?, field("build\tvcs.time=")?);
        Some(format!("commit {} of {}", revision.get(..12)?, time.get(..10)?))
    };
    let version = module.filter(|version| version.starts_with('v')).map(str::to_owned);
    version.or_else(commit).filter(|version| version.len() <= MAX_VERSION_LENGTH)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_the_modules_or_else_the_commits() {
        let commit = "build\tvcs.revision=0123456789abcdef\nbuild\tvcs.time=2026-01-02T03:04:05Z\n";
        let version = |module| parse(&format!("path\tx\nmod\tx\t{module}\th1:\n{commit}"));
        assert_eq!(version("v1.2.3").as_deref(), Some("v1.2.3"));
        assert_eq!(version("(devel)").as_deref(), Some("commit 0123456789ab of 2026-01-02"));
        assert_eq!(parse("mod\tx\t(devel)\n"), None);
    }
}
