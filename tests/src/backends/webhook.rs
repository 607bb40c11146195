//! A web server that keeps the JSON that is posted to it. It refuses the first post, as one that is restarting would.

use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow};
use serde_json::Value;
use tiny_http::{Response, Server};

pub struct Webhook {
    pub url: String,
    server: Arc<Server>,
    bodies: Arc<Mutex<Vec<Value>>>,
}

impl Webhook {
    pub fn start(host: &str) -> Result<Self> {
        let server = Arc::new(Server::http((host, 0)).map_err(|error| anyhow!(error))?);
        let (own, bodies) = (server.clone(), Arc::<Mutex<Vec<Value>>>::default());
        let kept = bodies.clone();
        std::thread::spawn(move || {
            for (number, mut request) in own.incoming_requests().enumerate() {
                if let (Ok(body), Ok(mut kept), 1..) =
                    (serde_json::from_reader(request.as_reader()), kept.lock(), number)
                {
                    kept.push(body);
                }
                let _ = request.respond(Response::empty(if number == 0 { 503 } else { 204 }));
            }
        });
        Ok(Self { url: format!("http://{}/hook", server.server_addr()), server, bodies })
    }

    pub fn bodies(&self) -> Vec<Value> {
        self.bodies.lock().map(|bodies| bodies.clone()).unwrap_or_default()
    }
}

impl Drop for Webhook {
    fn drop(&mut self) {
        self.server.unblock();
    }
}
