//! Where rustls decrypts and encrypts a record, in a program that has kept its symbols. Each
//! cipher of each crypto provider has its own pair of methods.

use std::fs::File;

use borehole_common::hooks;

use super::{
    Image, Probes, Purpose,
    returns::{IndirectJump, returns_in},
    sites::Part,
};

/// A path in rustls's panic messages.
const SOURCE_FILE: &[u8] = b"/src/msgs/deframer/";
const DECRYPT: &str = " as rustls::crypto::cipher::MessageDecrypter>::decrypt";
const ENCRYPT: &str = " as rustls::crypto::cipher::MessageEncrypter>::encrypt";
/// It stands in for a cipher until the handshake has chosen one.
const PLACEHOLDER: &str = "::InvalidMessage";

/// It has neither a set nor a missing one unless the program has rustls 0.23.
pub fn probes(file: &File) -> Probes {
    let mut probes = Probes::default();
    let Some(image) = Image::open(file).ok().filter(|it| it.contains(SOURCE_FILE)) else {
        return probes;
    };
    let methods = image.functions_by(method_of).filter(|_| cfg!(target_arch = "x86_64"));
    let mut methods = methods.unwrap_or_default();
    // The linker can fold equal methods into one.
    methods.sort_by_key(|(_, code)| code.start);
    methods.dedup();
    let site = |address, hook| image.site(image.file_offset(address)?, hook, 0);
    let sites_of = |wanted: &'static str| -> Part {
        let sites = methods.iter().filter(|(method, _)| *method == wanted).map(|(_, code)| {
            if wanted == ENCRYPT {
                return Some(vec![site(code.start, hooks::RUSTLS_ENCRYPTING)?]);
            }
            let returns = returns_in(&image, std::slice::from_ref(code), IndirectJump::JumpTable)?;
            let returns = returns.into_iter().map(|at| site(at, hooks::RUSTLS_DECRYPTED));
            returns.chain([site(code.start, hooks::RUSTLS_DECRYPTING)]).collect()
        });
        let sites = sites.collect::<Option<Vec<_>>>().map(|sites| sites.concat());
        sites.filter(|sites| !sites.is_empty()).ok_or("rustls's decrypt and encrypt")
    };
    probes.add(Purpose::Rustls, &[ENCRYPT, DECRYPT].map(sites_of));
    probes
}

fn method_of(symbol: &str) -> Option<&'static str> {
    let name =
        symbol.contains("crypter").then(|| format!("{:#}", rustc_demangle::demangle(symbol)));
    let name = name.filter(|name| !name.contains(PLACEHOLDER))?;
    [DECRYPT, ENCRYPT].into_iter().find(|method| name.ends_with(method))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_method_is_known_by_its_trait_and_a_closure_inside_it_is_not_taken() {
        let symbol = |of: &str, path: &str| {
            let of = format!("_$LT${of}$u20$as$u20$rustls..crypto..cipher..MessageDecrypter$GT$");
            method_of(&format!("_ZN{}{of}{path}17h0123456789abcdefE", of.len()))
        };
        assert_eq!(symbol("provider..Gcm", "7decrypt"), Some(DECRYPT));
        assert_eq!(symbol("provider..Gcm", "7decrypt28_$u7b$$u7b$closure$u7d$$u7d$"), None);
        assert_eq!(symbol("rustls..InvalidMessageDecrypter", "7decrypt"), None);
    }
}
