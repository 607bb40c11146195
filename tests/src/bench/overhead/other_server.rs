//! Small downloads from Garage, SeaweedFS or Versity.

use std::time::Duration;

use anyhow::Result;

use super::{Isolated, Workload};
use crate::{
    process::wait_for,
    servers::other_servers::{Product, Server},
};

const WARM_UP: Duration = Duration::from_secs(2);

pub type OtherServer = Isolated<Server>;

impl OtherServer {
    pub fn start(product: Product) -> Result<Self> {
        let server = product.start_from_copy()?;
        let uploads = Workload::SMALL_PUT.signed_for(&server.s3)?;
        // A SeaweedFS that has just started fails some.
        wait_for("the uploads to succeed", || Ok(uploads.run(WARM_UP).ok()))?;
        let mut load = Workload::SMALL_GET.signed_for(&server.s3)?;
        if product == Product::Garage {
            // Each of its answers waits 40 ms for a delayed ACK, so it takes more to keep it busy.
            load.connections *= 8;
        }
        load.run(WARM_UP)?;
        Self::new(server.pids(), server, load)
    }
}
