//! The names of a Go program's functions, for saying where a goroutine waits or runs.

use super::functions::Functions;

const MAX_FUNCTIONS: usize = 1 << 20;
const MAX_TEXT: usize = 16 << 20;
const MAX_NAME_LENGTH: usize = u8::MAX as usize;
/// One name in so many is stored whole.
const RUN: usize = 16;
/// How the names begin of the functions that wait only on behalf of their callers.
const PLUMBING: [&str; 12] = [
    "runtime.",
    "internal/",
    "sync.",
    "time.",
    "context.",
    "io.",
    "bufio.",
    "os.",
    "syscall.",
    "net.",
    "golang.org/x/sync/",
    "type:",
];

/// The garbage collector's work is its own, so its functions keep their names.
const COLLECTOR: &[u8] = b"runtime.gcDrain";

#[derive(Debug, Default)]
pub struct Names {
    first: u64,
    /// Where each function's code ends, counted from the first's start.
    ends: Vec<u32>,
    /// Neighbours share a package and a type. So each name is a count of the bytes that it keeps
    /// of the one before, a count of its own, and those.
    text: Vec<u8>,
    /// Where each run starts in the text.
    runs: Vec<u32>,
    last: Vec<u8>,
}

impl Names {
    pub(super) fn read(functions: &Functions) -> Self {
        let first = functions.iter().next().map_or(0, |function| function.addresses.start);
        let mut names = Self { first, ..Self::default() };
        for function in functions.iter().take(MAX_FUNCTIONS) {
            names.push(function.addresses.end, functions.name_of(&function));
        }
        names.ends.shrink_to_fit();
        names.text.shrink_to_fit();
        names
    }

    /// Functions must come in order of address. A name keeps the last part of its package's path,
    /// and loses its type parameters.
    pub fn push(&mut self, end: u64, name: &[u8]) {
        let is_plumbing = PLUMBING.iter().any(|start| name.starts_with(start.as_bytes()))
            && !name.starts_with(COLLECTOR);
        let name = if is_plumbing || self.text.len() >= MAX_TEXT { &[] } else { name };
        let (name, method) = match (memchr::memchr(b'[', name), memchr::memrchr(b']', name)) {
            (Some(open), Some(close)) => (&name[..open], &name[close + 1..]),
            _ => (name, &[][..]),
        };
        let mut name =
            [&name[memchr::memrchr(b'/', name).map_or(0, |at| at + 1)..], method].concat();
        name.truncate(MAX_NAME_LENGTH);
        if self.ends.len().is_multiple_of(RUN) {
            self.runs.push(self.text.len() as u32);
            self.last.clear();
        }
        let kept = name.iter().zip(&self.last).take_while(|(new, old)| new == old).count();
        self.text.extend([kept as u8, (name.len() - kept) as u8]);
        self.text.extend_from_slice(&name[kept..]);
        self.ends.push(end.wrapping_sub(self.first) as u32);
        self.last = name;
    }

    /// Nothing for a function that says nothing of its own.
    pub fn at(&self, address: u64) -> Option<String> {
        let offset = u32::try_from(address.checked_sub(self.first)?).ok()?;
        let index = self.ends.partition_point(|end| *end <= offset);
        let (mut name, mut text) =
            (Vec::new(), &self.text[*self.runs.get(index / RUN)? as usize..]);
        for _ in 0..=index % RUN {
            let ([kept, length], rest) = text.split_first_chunk()?;
            name.truncate((*kept).into());
            name.extend_from_slice(&rest[..(*length).into()]);
            text = &rest[(*length).into()..];
        }
        (!name.is_empty()).then(|| String::from_utf8_lossy(&name).into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_are_short_and_plumbing_has_none() {
        let mut names = Names::default();
        names.push(10, b"example.org/a/lock.(*Set[go.shape.*example.org/b.T]).Take");
        names.push(20, b"runtime.gopark");
        names.push(30, b"net/http.(*conn).serve");
        let found = [9, 10, 29, 30].map(|address| names.at(address).unwrap_or_default());
        assert_eq!(found, ["lock.(*Set).Take", "", "http.(*conn).serve", ""]);
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
        #[test]
        fn each_name_comes_back(given in prop::collection::vec("[ab]{0,6}|a{250,260}b?", 0..50)) {
            let mut names = Names::default();
            (1..).zip(&given).for_each(|(end, name)| names.push(end, name.as_bytes()));
            for (address, name) in (0..).zip(&given) {
                prop_assert_eq!(names.at(address).unwrap_or_default(), &name[..name.len().min(255)]);
            }
            prop_assert_eq!(names.at(given.len() as u64), None);
        }
    }
}
