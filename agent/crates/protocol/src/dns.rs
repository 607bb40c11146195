//! What a DNS message asks, and how it was answered.

use simple_dns::{Packet, PacketFlag, RCODE};

pub struct Message {
    pub id: u16,
    pub name: String,
    pub is_answer: bool,
    pub answers: usize,
    /// With whether it is a fault of the name server's.
    pub error: Option<(&'static str, bool)>,
}

impl Message {
    pub fn parse(datagram: &[u8]) -> Option<Self> {
        let packet = Packet::parse(datagram).ok()?;
        Some(Self {
            id: packet.id(),
            name: packet.questions.first()?.qname.to_string(),
            is_answer: packet.has_flags(PacketFlag::RESPONSE),
            answers: packet.answers.len(),
            error: match packet.rcode() {
                RCODE::NoError => None,
                RCODE::NameError => Some(("NXDOMAIN", false)),
                RCODE::ServerFailure => Some(("SERVFAIL", true)),
                RCODE::Refused => Some(("REFUSED", true)),
                _ => Some(("_OTHER", true)),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::datagram;

    #[test]
    fn a_missing_name_is_an_answer_and_a_failure_is_a_fault() {
        let read = |flags| Message::parse(&datagram(7, flags)).map(|it| (it.is_answer, it.error));
        assert_eq!(Message::parse(&datagram(7, [1, 0])).unwrap().name, "kms.test");
        assert_eq!(
            [[1, 0], [0x81, 0x83], [0x81, 0x82]].map(|flags| read(flags).unwrap()),
            [(false, None), (true, Some(("NXDOMAIN", false))), (true, Some(("SERVFAIL", true)))]
        );
    }

    proptest! {
        #![proptest_config(borehole_model::testing::seeded())]
        #[test]
        fn damage_gives_no_message_or_a_short_name(
            damage in prop::collection::vec((0..26usize, any::<u8>()), 0..5),
            tail: Vec<u8>,
        ) {
            let mut bytes = [datagram(7, [0x81, 0x80]), tail].concat();
            damage.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            prop_assert!(Message::parse(&bytes).is_none_or(|it| it.name.len() <= 4 * 255));
        }
    }
}
