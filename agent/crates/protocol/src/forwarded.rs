//! The addresses in `X-Forwarded-For`. Anyone can write them; who is believed is decided later.

use std::net::{IpAddr, SocketAddr};

use crate::http::Headers;

const MAX_HOPS: usize = 8;

/// From the last, which the nearest proxy added, up to one that is not an address.
pub fn addresses(headers: &Headers) -> Vec<IpAddr> {
    let address = |entry: &[u8]| {
        let entry = str::from_utf8(entry.trim_ascii()).ok()?;
        let with_port = || entry.parse::<SocketAddr>().ok().map(|it| it.ip());
        entry.trim_matches(['[', ']']).parse().ok().or_else(with_port).map(|it| it.to_canonical())
    };
    let lines: Vec<_> = headers.all("x-forwarded-for").collect();
    let entries = lines.into_iter().rev().flat_map(|line| line.rsplit(|byte| *byte == b','));
    entries.take(MAX_HOPS).map_while(address).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(lines: &[&str]) -> Vec<String> {
        let headers = Headers::new(lines.iter().map(|line| ("X-Forwarded-For", line.as_bytes())));
        addresses(&headers).iter().map(IpAddr::to_string).collect()
    }

    #[test]
    fn several_lines_are_one_list_which_ends_at_what_is_no_address() {
        let lines = ["10.0.0.1, unknown,[::2]:80", "::ffff:10.0.0.3 , 10.0.0.4:80"];
        assert_eq!(read(&lines), ["10.0.0.4", "10.0.0.3", "::2"]);
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
        #[test]
        fn nothing_that_a_client_sends_displaces_what_the_proxy_adds(sent in r"([\PC,]|::1,){0,40}") {
            let all = read(&[&format!("{sent}, 10.0.0.9")]);
            prop_assert!(all[0] == "10.0.0.9" && all.len() <= MAX_HOPS);
        }
    }
}
