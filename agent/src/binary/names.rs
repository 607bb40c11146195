//! The names of a Go program's functions, for saying where a goroutine waits.

use super::functions::Functions;

const MOST_FUNCTIONS: usize = 1 << 20;
const MOST_TEXT: usize = 16 << 20;
const LONGEST_NAME: usize = 128;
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

#[derive(Debug, Default)]
pub struct Names {
    first: u64,
    /// Where each function's code ends, counted from the first's start, and where its name does.
    ends: Vec<[u32; 2]>,
    text: Vec<u8>,
}

impl Names {
    pub(super) fn read(functions: &Functions) -> Self {
        let first = functions.iter().next().map_or(0, |function| function.addresses.start);
        let mut names = Self { first, ..Self::default() };
        for function in functions.iter().take(MOST_FUNCTIONS) {
            names.push(function.addresses.end, functions.name_of(&function));
        }
        names.ends.shrink_to_fit();
        names.text.shrink_to_fit();
        names
    }

    /// Functions must come in order of address. A name keeps the last part of its package's path,
    /// and loses its type parameters.
    pub fn push(&mut self, end: u64, name: &[u8]) {
        let is_plumbing = PLUMBING.iter().any(|start| name.starts_with(start.as_bytes()));
        if !is_plumbing && self.text.len() < MOST_TEXT {
            let (name, method) = match (memchr::memchr(b'[', name), memchr::memrchr(b']', name)) {
                (Some(open), Some(close)) => (&name[..open], &name[close + 1..]),
                _ => (name, &[][..]),
            };
            let name = &name[memchr::memrchr(b'/', name).map_or(0, |at| at + 1)..];
            for part in [name, method] {
                self.text.extend_from_slice(&part[..part.len().min(LONGEST_NAME)]);
            }
        }
        self.ends.push([end.wrapping_sub(self.first) as u32, self.text.len() as u32]);
    }

    /// Nothing for a function that says nothing of its own.
    pub fn at(&self, address: u64) -> Option<String> {
        let offset = u32::try_from(address.checked_sub(self.first)?).ok()?;
        let index = self.ends.partition_point(|[end, _]| *end <= offset);
        let start = index.checked_sub(1).map_or(0, |before| self.ends[before][1]);
        let name = &self.text[start as usize..self.ends.get(index)?[1] as usize];
        (!name.is_empty()).then(|| String::from_utf8_lossy(name).into())
    }
}

#[cfg(test)]
mod tests {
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
}
