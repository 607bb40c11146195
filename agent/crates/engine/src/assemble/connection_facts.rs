//! What a request says of its connection: how that was set up, how it fared, and who closed it.

use borehole_model::{
    event::{SocketAction, SocketCall},
    span::{Attr, Attributes},
    time::KernelTime,
};

use super::process::Process;

/// The first byte of a TLS record that changes the cipher, and of one of the handshake.
const HANDSHAKE_RECORDS: [u8; 2] = [0x14, 0x16];

impl Process {
    /// Those of the latest request on it, while its trace is open.
    pub fn facts_of(&mut self, connection: u32) -> Option<&mut Attributes> {
        let served = self.connections.get(&connection)?;
        let id = served.last_draft().or(served.streams.values().next_back().copied())?;
        Some(&mut self.drafts.get_mut(&id)?.facts)
    }

    /// Only the first request on a connection has waited for these.
    pub fn note_setup(&mut self, connection: u32) -> Option<()> {
        let handshake = self.connections.get_mut(&connection)?.handshake.take();
        let accept = self.accept_waits.remove(&connection);
        handshake.map(drop).or(accept.map(drop))?;
        let facts = self.facts_of(connection)?;
        facts.set_some(Attr::AcceptWait, accept);
        facts
            .set_some(Attr::Handshake, handshake.map(|[start, end]| end.0.saturating_sub(start.0)));
        Some(())
    }

    pub fn note_life(&mut self, call: &SocketCall, time: KernelTime) -> Option<()> {
        let served = self.connections.get_mut(&call.connection)?;
        let is_handshake = || {
            !call.encrypted && call.data.first().is_some_and(|it| HANDSHAKE_RECORDS.contains(it))
        };
        let closer = match call.action {
            SocketAction::Received | SocketAction::Sent => {
                if call.starts_call && is_handshake() && !served.http.has_had_request() {
                    served.handshake.get_or_insert([time; 2])[1] = time;
                    served.handshake_arrived = served.handshake_arrived.or(call.arrived);
                }
                return None;
            }
            SocketAction::EndOfInput | SocketAction::Failed => "client",
            SocketAction::Closed => "server",
        };
        let facts = self.facts_of(call.connection)?;
        facts.text(Attr::ClosedBy).is_none().then(|| facts.set(Attr::ClosedBy, closer))
    }
}
