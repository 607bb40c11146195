//! The name by which an analysis knows each server.

use std::collections::BTreeMap;

use borehole_model::time::SECOND;

/// Each resource's host, with its process where a host has several servers. A server that has
/// restarted is still one. `lifetimes` has the first and the last time of each resource.
pub fn names(resources: &[Vec<(String, String)>], lifetimes: &[[u64; 2]]) -> Vec<String> {
    let described = resources.iter().map(|resource| {
        let get =
            |name| resource.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str());
        let service = get("service.name");
        (get("host.name").or(service).unwrap_or("unknown"), service, get("process.pid"))
    });
    let mut hosts = BTreeMap::<_, BTreeMap<_, _>>::new();
    for ((host, service, pid), [start, end]) in described.clone().zip(lifetimes) {
        let Some(pid) = pid.filter(|_| start <= end) else { continue };
        let (_, [first, last]) =
            hosts.entry(host).or_default().entry(pid).or_insert((service, [*start, *end]));
        (*first, *last) = (*start.min(first), *end.max(last));
    }
    hosts.retain(|_, processes| {
        let mut processes: Vec<_> = processes.values().collect();
        processes.sort_by_key(|(_, [start, _])| *start);
        processes.array_windows().any(|[(service, [_, end]), (next_service, [start, _])]| {
            service != next_service || start.saturating_add(SECOND) < *end
        })
    });
    let name =
        |(host, _, pid): (&str, _, Option<&str>)| match pid.filter(|_| hosts.contains_key(host)) {
            Some(pid) => format!("{host}[{pid}]"),
            None => host.to_owned(),
        };
    described.map(name).collect()
}

/// The host in one of those names.
pub fn machine_of(name: &str) -> &str {
    name.rsplit_once('[').map_or(name, |(host, _)| host)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restart_keeps_the_name_and_servers_side_by_side_get_their_pids() {
        let server = |pid: &str| {
            [("host.name", "n1"), ("service.name", "minio"), ("process.pid", pid)]
                .map(|(name, value)| (name.to_owned(), value.to_owned()))
                .to_vec()
        };
        let both = [server("7"), server("8")];
        let seconds = |times: [[u64; 2]; 2]| times.map(|it| it.map(|time| time * SECOND));
        assert_eq!(names(&both, &seconds([[0, 10], [12, 30]])), ["n1", "n1"]);
        assert_eq!(names(&both, &seconds([[0, 20], [12, 30]])), ["n1[7]", "n1[8]"]);
        assert_eq!(["n1[7]", "n1"].map(machine_of), ["n1"; 2]);
    }
}
