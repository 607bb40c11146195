//! Keeps a table of this node's pods. While the API server is away, the table stays as it was.

use std::{collections::BTreeMap, sync::mpsc, time::Duration};

use borehole_model::text::with_causes;
use borehole_otlp::runtime::runtime;
use http_body_util::BodyExt;
use serde::Deserialize;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    Choice,
    api::{Account, MAX_ANSWER_SIZE, SILENT},
    pod::{Metadata, Object, Pod},
};

const MAX_PODS: usize = 4096;
const NEEDED: &str = "a ClusterRole that may list and watch pods";
const OUTSIDE: &str = "--k8s-node needs a pod with a service account; leave it out elsewhere";
/// The start waits this long for the first list, so that the first spans have their pods.
const FIRST_LIST: Duration = Duration::from_secs(2);
/// The server ends each watch after one or two of these, so a connection that has died is found.
const WATCH_SECONDS: u64 = 300;
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];

/// By uid.
type Table = BTreeMap<String, Pod>;

pub struct Pods(watch::Receiver<Table>);

#[derive(Deserialize)]
struct List {
    metadata: Metadata,
    items: Vec<Object>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "UPPERCASE")]
enum Change {
    Added {
        object: Object,
    },
    Modified {
        object: Object,
    },
    Deleted {
        object: Object,
    },
    /// The watch has fallen behind, and is about to end.
    #[serde(other)]
    Other,
}

impl Pods {
    pub fn watch(node: &str, choice: Choice) -> Result<Self, String> {
        Account::read().ok_or(OUTSIDE)?;
        let runtime = runtime();
        let runtime = runtime.map_err(|error| error.to_string())?;
        let ((table, seen), (tried, first_try)) = (watch::channel(Table::new()), mpsc::channel());
        let path = format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}");
        let watcher = Watcher { path, choice, table, tried: Some(tried), is_away: false };
        std::thread::spawn(move || runtime.block_on(watcher.run()));
        let _ = first_try.recv_timeout(FIRST_LIST);
        Ok(Self(seen))
    }

    /// Since it was last asked.
    pub fn has_changed(&mut self) -> bool {
        self.0.borrow_and_update().has_changed()
    }

    /// Reads the pod of a process with these cgroups.
    pub fn read<T>(&self, cgroups: &str, read: impl FnOnce(&Pod) -> T) -> Option<T> {
        self.0.borrow().values().find(|pod| pod.holds(cgroups)).map(read)
    }
}

struct Watcher {
    path: String,
    choice: Choice,
    table: watch::Sender<Table>,
    /// Dropped once the first list has come or failed.
    tried: Option<mpsc::Sender<()>>,
    is_away: bool,
}

impl Watcher {
    async fn run(mut self) {
        let mut pause = PAUSES[0];
        while !self.table.is_closed() {
            let problem = self.list_and_follow().await.err();
            self.tried = None;
            pause = if self.is_away { PAUSES[1].min(pause * 2) } else { PAUSES[0] };
            if let Some(problem) = problem.filter(|_| !self.is_away) {
                log::warn!("cannot watch this node's pods, so they stay as last seen: {problem}");
                self.is_away = true;
            }
            // So that a thousand agents do not all come back at once.
            sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
        }
    }

    async fn list_and_follow(&mut self) -> Result<(), String> {
        let account = Account::read().ok_or(OUTSIDE)?;
        let list: List = account.get(&format!("{}&resourceVersion=0", self.path), NEEDED).await?;
        self.table.send_modify(|table| {
            table.clear();
            list.items.into_iter().for_each(|object| self.put(table, object));
        });
        self.tried = None;
        let (since, seconds) =
            (list.metadata.resource_version, WATCH_SECONDS + fastrand::u64(..WATCH_SECONDS));
        let path =
            format!("{}&watch=1&resourceVersion={since}&timeoutSeconds={seconds}", self.path);
        let (mut body, mut unread) = (account.open(&path, NEEDED).await?, Vec::new());
        if std::mem::take(&mut self.is_away) {
            log::info!("watching this node's pods again");
        }
        let longest_silence = Duration::from_secs(seconds) + PAUSES[1];
        while let Some(frame) = timeout(longest_silence, body.frame()).await.map_err(|_| SILENT)? {
            let frame = frame.map_err(|error| with_causes(&error))?;
            unread.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
            while let Some(end) = memchr::memchr(b'\n', &unread) {
                let change = serde_json::from_slice(unread.drain(..=end).as_slice());
                self.apply(change.map_err(|error| error.to_string())?);
            }
            if unread.len() > MAX_ANSWER_SIZE {
                return Err("the API server sent a pod of more than 16 MiB".into());
            }
        }
        Ok(())
    }

    fn apply(&self, change: Change) {
        self.table.send_modify(|table| match change {
            Change::Added { object } | Change::Modified { object } => self.put(table, object),
            Change::Deleted { object } => _ = table.remove(&object.metadata.uid),
            Change::Other => {}
        });
    }

    fn put(&self, table: &mut Table, object: Object) {
        if table.len() < MAX_PODS || table.contains_key(&object.metadata.uid) {
            table.insert(object.metadata.uid.clone(), Pod::new(object, &self.choice));
        } else {
            log::warn!("this node has more than {MAX_PODS} pods, so one is left out");
        }
    }
}
