//! Where OpenSSL's reads and writes begin and return, in a library or in a program that has it.

use std::fs::File;

use borehole_common::hooks;

use super::{
    Image, Probes, Purpose,
    returns::{IndirectJump, returns_in},
    sites::Part,
};

/// GCC moves the rare paths of a function to a symbol with this suffix.
const COLD: &str = ".cold";
const SET_DESCRIPTOR: &str = "SSL_set_fd";
/// Each with its hook, and the index of the argument that points to its count of bytes.
const TRANSFERS: [(&str, u32, u32); 5] = [
    ("SSL_write", hooks::OPENSSL_WROTE, 0),
    ("SSL_read", hooks::OPENSSL_READ, 0),
    ("SSL_write_ex", hooks::OPENSSL_WROTE, 3),
    ("SSL_write_ex2", hooks::OPENSSL_WROTE, 4),
    ("SSL_read_ex", hooks::OPENSSL_READ, 3),
];

/// There are none unless both `SSL_read` and `SSL_write` can be probed.
pub fn probes(file: &File) -> Probes {
    let mut probes = Probes::default();
    let Ok(image) = Image::open(file) else { return probes };
    let cold_names = TRANSFERS.map(|(name, ..)| format!("{name}{COLD}"));
    let names = TRANSFERS.iter().map(|(name, ..)| *name).chain([SET_DESCRIPTOR]);
    let names: Vec<_> = names.chain(cold_names.iter().map(String::as_str)).collect();
    let found = image.functions(&names);
    let site = |address, hook, detail| image.site(image.file_offset(address)?, hook, detail);
    let sites_in = |name: &str, hook, count| {
        let entry = found.get(name)?.start;
        let pieces = [name, &format!("{name}{COLD}")].map(|name| found.get(name).cloned());
        let pieces = pieces.into_iter().flatten();
        let returns = returns_in(&image, &pieces.collect::<Vec<_>>(), IndirectJump::TailCall)?;
        let returns = returns.into_iter().map(|address| site(address, hook, 0));
        returns.chain([site(entry, hooks::OPENSSL_ENTERED, count)]).collect::<Option<_>>()
    };
    let mut parts: Vec<Part> =
        TRANSFERS.map(|(name, hook, count)| sites_in(name, hook, count).ok_or(name)).into();
    if !parts[..2].iter().all(Result::is_ok) {
        return probes;
    }
    let given =
        found.get(SET_DESCRIPTOR).and_then(|code| site(code.start, hooks::OPENSSL_GIVEN_SOCKET, 0));
    parts.insert(0, given.map(|site| vec![site]).ok_or(SET_DESCRIPTOR));
    // Older releases lack some of the functions, so no server can call those.
    parts.retain(|part| part.as_ref().err().is_none_or(|name| found.contains_key(name)));
    probes.note_missing(Purpose::Tls, &parts);
    parts.retain(Result::is_ok);
    probes.add(Purpose::Tls, &parts);
    probes
}
