//! Where a runtime changes the state of a goroutine, and where it stops and starts the world.

use std::fs::File;

use borehole_common::hooks;

use super::{
    Image, Module,
    call_sites::calls_of,
    frame::Frame,
    functions::Named,
    sites::{Probes, Purpose, Site, Sites},
};

const CHANGE: &str = "runtime.casgstatus";
/// Its callers that every version has. A probe at its own entry would also fire at system calls.
const CERTAIN: [&str; 5] = [
    "runtime.park_m",
    "runtime.goschedImpl",
    "runtime.ready",
    "runtime.injectglist",
    "runtime.execute",
];
/// Those that come and go, or are inlined.
const LIKELY: [&str; 6] = [
    "runtime.goexit0",
    "runtime.gdestroy",
    "runtime.exitsyscall0",
    "runtime.exitsyscallNoP",
    "runtime.findRunnable",
    "runtime.goyield_m",
];
const GO_PAUSE: [(&str, u32); 2] = [
    ("runtime.startTheWorldWithSema", hooks::PAUSE_ENDED),
    ("runtime.stopTheWorldWithSema", hooks::PAUSE_BEGAN),
];
/// HotSpot's `SafepointSynchronize::end` and `begin`.
const JVM_PAUSE: [(&str, u32); 2] = [
    ("_ZN20SafepointSynchronize3endEv", hooks::PAUSE_ENDED),
    ("_ZN20SafepointSynchronize5beginEv", hooks::PAUSE_BEGAN),
];

/// All that [`add_go_probes`] may ask for.
pub fn functions() -> impl Iterator<Item = &'static str> {
    CERTAIN.into_iter().chain(LIKELY).chain(GO_PAUSE.map(|(name, _)| name)).chain([CHANGE])
}

pub fn add_go_probes(image: &Image, module: &Module, named: &Named, probes: &mut Probes) {
    let changes_in = |caller| {
        let calls = calls_of(image, named.get(caller)?, named.get(CHANGE)?)?.into_iter();
        let site = |file_offset| Site { file_offset, hook: hooks::GOROUTINE_CHANGED, detail: 0 };
        Some(calls.map(site).collect::<Vec<_>>()).filter(|sites| !sites.is_empty())
    };
    let likely = LIKELY.into_iter().map(changes_in).filter(Option::is_some);
    probes.add(Purpose::Scheduler, &likely.chain(CERTAIN.map(changes_in)).collect::<Vec<_>>());
    let pause = GO_PAUSE.map(|(name, hook)| {
        let file_offset = Frame::read(image, module, named.get(name)?)?.entry()?;
        Some(vec![Site { file_offset, hook, detail: 0 }])
    });
    probes.add(Purpose::Pauses, &pause);
}

/// Nothing for a JVM that has been stripped of its symbols.
pub fn jvm_sites(library: &File) -> Option<Sites> {
    let image = Image::open(library).ok()?;
    let found = image.functions(&JVM_PAUSE.map(|(name, _)| name))?;
    let sites = JVM_PAUSE.into_iter().map(|(name, hook)| {
        Some(Site { file_offset: image.file_offset(found.get(name)?.0)?, hook, detail: 0 })
    });
    Some(Sites { purpose: Purpose::Pauses, sites: sites.collect::<Option<_>>()? })
}
