//! Where a runtime changes the state of a goroutine, and where it stops and starts the world.

use std::fs::File;

use borehole_common::hooks;

use super::{
    Image, Probes, Purpose,
    go_probes::{SiteFinder, require},
    types::Library,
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
const LIKELY: [&str; 7] = [
    "runtime.goexit0",
    "runtime.gdestroy",
    "runtime.exitsyscall0",
    "runtime.exitsyscallNoP",
    "runtime.findRunnable",
    "runtime.findrunnable",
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

pub fn add_go_probes(finder: &SiteFinder, library: Library, probes: &mut Probes) {
    let changes_in = |caller| finder.calls(caller, CHANGE, hooks::GOROUTINE_CHANGED);
    let likely = LIKELY.into_iter().map(changes_in).filter(Result::is_ok);
    let types = require(library.layout.g_address != 0, "runtime.gobuf");
    let changes: Vec<_> = likely.chain(CERTAIN.map(changes_in)).chain([types]).collect();
    probes.add(Purpose::Scheduler, &changes);
    probes.add(Purpose::Pauses, &GO_PAUSE.map(|(name, hook)| finder.entry(name, hook, 0)));
}

/// A JVM that has been stripped of its symbols takes none.
pub fn jvm_probes(library: &File) -> Probes {
    let mut probes = Probes::default();
    let Ok(image) = Image::open(library) else { return probes };
    let found = image.functions(&JVM_PAUSE.map(|(name, _)| name));
    let entry = |name, hook| image.site(image.file_offset(found.get(name)?.start)?, hook, 0);
    let parts = JVM_PAUSE.map(|(name, hook)| Ok(vec![entry(name, hook).ok_or(name)?]));
    probes.add(Purpose::Pauses, &parts);
    probes
}
