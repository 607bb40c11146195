//! What a client span says of the request that it stands for.

use borehole_model::{
    hop::Hop,
    span::{Attr, Attributes},
};

#[derive(Clone, Default)]
pub struct Sent {
    pub method: Option<&'static str>,
    /// With its port, if the URL had one.
    pub host: String,
    pub status: Option<u16>,
    /// The rest are for a call to another node of its cluster.
    pub system: Option<&'static str>,
    pub operation: Option<&'static str>,
    pub hop: Option<Hop>,
    /// The size of the request, and that of the response.
    pub sizes: [u64; 2],
}

pub fn split_host(host: &str) -> (String, Option<u64>) {
    let with_port =
        host.rsplit_once(':').and_then(|(host, port)| Some((host, Some(port.parse().ok()?))));
    let (host, port) = with_port.unwrap_or((host, None));
    (host.trim_matches(['[', ']']).to_owned(), port)
}

impl Sent {
    pub fn describe(self, attributes: &mut Attributes) {
        let (host, port) = split_host(&self.host);
        attributes.set_some(Attr::Method, self.method);
        attributes.set(Attr::ServerAddress, host);
        attributes.set_some(Attr::ServerPort, port);
        attributes.set_some(Attr::Status, self.status.map(u64::from));
        attributes.set_some(Attr::RpcSystem, self.system);
        attributes.set_some(Attr::RpcMethod, self.operation);
        for (name, size) in
            [Attr::RpcRequestSize, Attr::RpcResponseSize].into_iter().zip(self.sizes)
        {
            attributes.set_some(name, Some(size).filter(|size| *size > 0));
        }
    }
}
