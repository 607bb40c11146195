//! Reads field offsets of Go's structs from their type descriptors.

use std::collections::HashMap;

use borehole_common::maps::GoLayout;

use super::{Image, Module, functions::Named, go_probes::Http2Server, grid, grpc, u32_at, u64_at};

/// Offsets in `abi.Type` and the descriptors that extend it.
const KIND: usize = 23;
const NAME: usize = 40;
const POINTEE: usize = 48;
const PACKAGE: usize = 48;
const FIELDS: usize = 56;
const DESCRIPTOR_SIZE: usize = 80;
const FIELD_SIZE: u64 = 24;
const POINTER: u8 = 22;
const STRUCT: u8 = 25;
const USUAL_BYTES: u64 = 12 << 20;
const MAX_FIELDS: u64 = 512;
/// Packages in different directories can share a name.
const MAX_NAMESAKES: usize = 16;

/// A type shares its pointer's name.
pub const WANTED: [&str; 6] = [
    "*runtime.g",
    "*net.TCPConn",
    "*tls.Conn",
    "*http.Request",
    "*http.Response",
    "*http.persistConn",
];

pub struct Types<'a> {
    image: &'a Image<'a>,
    /// The addresses of the descriptors of each name and kind.
    found: HashMap<(&'static str, u8), Vec<u64>>,
    http2: &'static Http2Server,
    /// Go 1.18 keeps a flag in the lowest bit of a field's offset.
    offset_shift: u32,
}

/// Which parts of a [`GoLayout`] are filled in.
#[derive(Clone, Copy, Debug)]
pub struct Library {
    pub layout: GoLayout,
    pub tls: bool,
    /// A `net.netFD` has the address of its `poll.FD`.
    pub closes: bool,
    pub http_client: bool,
    pub http2_server: bool,
}

impl<'a> Types<'a> {
    pub fn read(image: &'a Image, module: &Module, named: &Named) -> Option<Self> {
        let (http2, mut wanted) = (Http2Server::of(named), WANTED.to_vec());
        let has_http2 = named.contains_key(http2.run_handler);
        if has_http2 {
            wanted.extend([http2.connection_type, http2.writer_type]);
        }
        if named.contains_key(grid::ENTRIES[0].0) {
            wanted.extend(grid::TYPES);
        } else if named.contains_key(grpc::SERVE) && !named.contains_key(grid::SERVER) {
            wanted.extend(grpc::TYPES);
        }
        // The descriptors come first, and much else after them. A starting server does not wait.
        let whole = module.types.end.checked_sub(module.types.start)?;
        let is_enough = |types: &Self| {
            types.found.len() == 2 * wanted.len()
                && types.runtime().is_some()
                && types.library().http2_server == has_http2
        };
        let scan = |length| Self::scan(image, module, &wanted, http2, length);
        let first = (whole > USUAL_BYTES).then(|| scan(USUAL_BYTES)).flatten();
        first.filter(is_enough).or_else(|| scan(whole))
    }

    fn scan(
        image: &'a Image,
        module: &Module,
        wanted: &[&'static str],
        http2: &'static Http2Server,
        length: u64,
    ) -> Option<Self> {
        let types = image.read(module.types.start, length)?;

        // A name is a byte of flags, a length and the text.
        let places = |name: &'static str| {
            let text = [&[name.len() as u8], name.as_bytes()].concat();
            let places = memchr::memmem::find_iter(&types, &text).take(MAX_NAMESAKES);
            places.filter_map(|at| Some((at.checked_sub(1)? as u32, name))).collect::<Vec<_>>()
        };
        let mut names: Vec<_> = wanted.iter().copied().flat_map(places).collect();
        names.sort_unstable();
        let mut found = HashMap::<_, Vec<_>>::new();
        for at in (0..types.len().saturating_sub(DESCRIPTOR_SIZE)).step_by(8) {
            let kind = types[at + KIND] & 0x1f;
            if matches!(kind, POINTER | STRUCT)
                && let Ok(index) =
                    names.binary_search_by_key(&u32_at(&types, at + NAME)?, |(at, _)| *at)
            {
                let known = found.entry((names[index].1, kind)).or_default();
                known.extend(
                    (known.len() < MAX_NAMESAKES).then_some(module.types.start + at as u64),
                );
            }
        }
        let types = Self { image, found, http2, offset_shift: 0 };
        // The upper bound of a goroutine's stack is 8 bytes in, in every release.
        let is_shifted = types.of("*runtime.g", ["stack", "hi"]) == Some([0, 16]);
        Some(Self { offset_shift: is_shifted.into(), ..types })
    }

    /// The offsets of `g.goid`, `g.m` and `m.curg`.
    pub fn runtime(&self) -> Option<[u32; 3]> {
        self.structs("*runtime.g").find_map(|g| {
            // The kernel program expects the stack's bounds at the start.
            self.offsets(g, ["stack"]).filter(|offsets| *offsets == [0])?;
            let ([goid], [m, curg]) = (self.offsets(g, ["goid"])?, self.offsets(g, ["m", "curg"])?);
            Some([goid, m, curg])
        })
    }

    pub fn library(&self) -> Library {
        let mut layout: GoLayout = bytemuck::Zeroable::zeroed();
        let connections = self.found.get(&("*net.TCPConn", POINTER)).into_iter().flatten();
        let tcp = connections.copied().find_map(|pointer| {
            let [0, 0, file, descriptor] = self.offsets(pointer, ["conn", "fd", "pfd", "Sysfd"])?
            else {
                return None;
            };
            Some((pointer, file.checked_add(descriptor)?, file == 0))
        });
        let closes;
        (layout.tcp_connection_type, layout.descriptor, closes) = tcp.unwrap_or_default();
        let mut http_client = || {
            [layout.request_method] = self.of("*http.Request", ["Method"])?;
            [layout.request_url, layout.url_host] = self.of("*http.Request", ["URL", "Host"])?;
            [layout.response_status] = self.of("*http.Response", ["StatusCode"])?;
            [layout.client_connection] = self.of("*http.persistConn", ["conn"])?;
            tcp
        };
        let http_client = http_client().is_some();
        let mut http2_server = || {
            [layout.server_connection] = self.of(self.http2.connection_type, ["conn"])?;
            [layout.writer_state, layout.state_stream, layout.stream_id] =
                self.of(self.http2.writer_type, ["rws", "stream", "id"])?;
            tcp
        };
        let http2_server = http2_server().is_some();
        let saved = |register| {
            self.of("*runtime.g", ["sched", register])?.into_iter().try_fold(0, u32::checked_add)
        };
        (layout.g_address, layout.g_frame) = saved("pc").zip(saved("bp")).unwrap_or_default();
        layout.g_parent_goid = self.of("*runtime.g", ["parentGoid"]).map_or(0, |[offset]| offset);
        layout.grid = grid::layout(self).unwrap_or(layout.grid);
        layout.grpc = tcp.and_then(|_| grpc::layout(self)).unwrap_or(layout.grpc);
        let tls = tcp.is_some() && self.of("*tls.Conn", ["conn"]) == Some([0]);
        Library { layout, tls, closes, http_client, http2_server }
    }

    fn structs(&self, name: &'static str) -> impl Iterator<Item = u64> {
        self.found.get(&(name, STRUCT)).into_iter().flatten().copied()
    }

    /// Nothing if namesakes disagree, since there is then no telling which is meant.
    pub fn of<const N: usize>(&self, name: &'static str, path: [&str; N]) -> Option<[u32; N]> {
        let is_standard = |address: &u64| {
            let witness = match name {
                // golang.org/x/net/http2 has the same types, with their fields in other places.
                _ if name.starts_with("*http2.") => {
                    return self.is_in(*address, self.http2.package);
                }
                "*http.Request" => "GetBody",
                "*http.Response" => "Uncompressed",
                _ => path[0],
            };
            self.offsets(*address, [witness]).is_some()
        };
        let mut answers = self
            .structs(name)
            .filter(is_standard)
            .filter_map(|address| self.offsets(address, path));
        let first = answers.next()?;
        answers.all(|other| other == first).then_some(first)
    }

    /// Whether this field of the struct is a pointer.
    pub fn has_pointer(&self, name: &'static str, field: &str) -> bool {
        let read = |address| self.image.read(address, DESCRIPTOR_SIZE as u64);
        let kind = |address| Some(read(self.field(&read(address)?, field)?.1)?[KIND] & 0x1f);
        self.structs(name).any(|address| kind(address) == Some(POINTER))
    }

    /// The offset of each field in the struct that the one before is, or points to.
    fn offsets<const N: usize>(&self, mut address: u64, path: [&str; N]) -> Option<[u32; N]> {
        let (mut offsets, read) =
            ([0; N], |address| self.image.read(address, DESCRIPTOR_SIZE as u64));
        for (offset, name) in offsets.iter_mut().zip(path) {
            let mut descriptor = read(address)?;
            if descriptor[KIND] & 0x1f == POINTER {
                descriptor = read(u64_at(&descriptor, POINTEE)?)?;
            }
            (*offset, address) =
                self.field(&descriptor, name).filter(|_| descriptor[KIND] & 0x1f == STRUCT)?;
        }
        Some(offsets)
    }

    /// A field's offset, and the address of its type.
    fn field(&self, descriptor: &[u8], wanted: &str) -> Option<(u32, u64)> {
        let count = u64_at(descriptor, FIELDS + 8)?.min(MAX_FIELDS);
        let fields = self.image.read(u64_at(descriptor, FIELDS)?, count * FIELD_SIZE)?;
        fields.chunks_exact(FIELD_SIZE as usize).find_map(|field| {
            u64_at(field, 0).filter(|name| self.is_name(*name, wanted))?;
            Some(((u64_at(field, 16)? >> self.offset_shift).try_into().ok()?, u64_at(field, 8)?))
        })
    }

    /// Whether the struct at `address` has private fields of this package.
    fn is_in(&self, address: u64, package: &str) -> bool {
        let descriptor = self.image.read(address, DESCRIPTOR_SIZE as u64).unwrap_or_default();
        u64_at(&descriptor, PACKAGE).is_some_and(|name| self.is_name(name, package))
    }

    fn is_name(&self, address: u64, wanted: &str) -> bool {
        let name = self.image.read(address, 2 + wanted.len() as u64);
        name.is_some_and(|it| usize::from(it[1]) == wanted.len() && &it[2..] == wanted.as_bytes())
    }
}
