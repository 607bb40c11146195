//! The three protocols of the Storage Container Manager. Recon speaks the one for datanodes too.

use super::{Service, envelope, grant, granting, known_container, names, status};
use crate::{
    CorrelationKey,
    call::{Command, Reply},
    protobuf::Message,
};

const ALLOCATE_BLOCK: u64 = 11;
const SEND_HEARTBEAT: u64 = 3;

pub fn command(service: Service, request: Message) -> Command {
    let names = match service {
        Service::ScmBlocks => &names::SCM_BLOCK_COMMANDS,
        Service::ScmContainers => &names::SCM_CONTAINER_COMMANDS,
        Service::Recon => &names::RECON_COMMANDS,
        _ => &names::SCM_DATANODE_COMMANDS,
    };
    let mut command = Command { is_run_by_replier: true, ..envelope(request, names) };
    match (service, request.number(1)) {
        (Service::ScmBlocks, Some(ALLOCATE_BLOCK)) => {
            (command.size, command.is_passed_on) = (request.at(&[ALLOCATE_BLOCK]).number(1), true)
        }
        (Service::ScmContainers, Some(3)) => command.container = request.at(&[8]).number(1),
        (Service::ScmDatanodes | Service::Recon, Some(SEND_HEARTBEAT)) => command.is_routine = true,
        _ => {}
    }
    command
}

pub fn reply(service: Service, envelope: Message) -> Reply {
    let code = envelope.number(5);
    match service {
        Service::ScmBlocks => {
            let blocks = envelope.at(&[ALLOCATE_BLOCK]).all(3).map(|block| block.at(&[1]));
            let mut reply = granting(status(code, &names::SCM_BLOCK_STATUSES), blocks);
            reply.grants.extend(reply.container.map(known_container));
            reply
        }
        Service::ScmContainers => status(code, &names::SCM_CONTAINER_STATUSES),
        _ => Reply {
            has_news: envelope.at(&[8]).get(2).is_some(),
            ..status(code, &names::SCM_DATANODE_STATUSES)
        },
    }
}

/// What a request in SCM's own log makes, and a reply will grant: a container, or the first of a
/// batch of block ids (SCMRatisProtocol.proto).
pub fn made_by(request: Message) -> Option<CorrelationKey> {
    let method = request.get(2)?;
    let argument = |index| Some(method.all(2).nth(index)?.at(&[2]));
    match method.get(1)?.0 {
        b"addContainer" => argument(0)?.number(1).map(known_container),
        b"allocateBatch" if argument(0)?.0 == b"localId" => {
            Some(grant(u64::from_be_bytes(argument(1)?.0.try_into().ok()?).checked_add(1)?))
        }
        _ => None,
    }
}
