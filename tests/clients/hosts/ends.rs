//! Running the two halves of the cases in this folder's C files.

use crate::conformance;
use crate::harness::{Finished, Lab, Running, Stack, free_port};
use crate::network::Host;
use std::fmt::Display;

/// A lab that has the cases, on a host if one is given.
pub fn lab(host: Option<&Host>) -> Lab {
    let lab = host.into_iter().fold(Lab::new(Stack::Debian), Lab::on);
    let files =
        ["ends", "congestion", "delayed_acks"].map(|it| format!("tests/clients/hosts/{it}.c"));
    conformance::compile(&lab, &files.each_ref().map(String::as_str));
    lab
}

/// The command lines of one case.
pub struct Case {
    pub port: u16,
    pub requester: String,
    pub responder: String,
}

impl Case {
    pub fn new(name: &str, responder: impl Display, variables: &str) -> Self {
        let port = free_port();
        let place = format!("RESPONDER={responder} TCP_PORT={port}");
        let [requester, responder] = ["requester", "responder"].map(|half| {
            format!("env SEMANTICS_TIME_LIMIT=120 {place} {variables} ./cases {name}_{half}")
        });
        Self { port, requester, responder }
    }

    /// Starts the requester in one lab and the responder in the other.
    pub fn start(&self, [near, far]: [&Lab; 2]) -> [Running; 2] {
        let responder = far.start(&self.responder).listening_on(self.port);
        [near.start(&self.requester), responder]
    }

    pub fn run(&self, labs: [&Lab; 2]) -> [Finished; 2] {
        self.start(labs).map(Running::finish)
    }
}
