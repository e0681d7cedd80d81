//! What takes the place of the network and of captures in a build without the `roce` feature.
#![allow(missing_docs)] // The items are documented where the feature defines them.

use super::{Host, IpUdpFields};
use crate::fabric::Fabric;
use bnxt_re_backend::{Error::Unsupported, Result};
use std::{net::IpAddr, path::Path, sync::Arc};

pub enum UdpHost {}

impl UdpHost {
    pub fn start(_: &Fabric, _: IpAddr) -> Result<Arc<dyn Host>> {
        Err(Unsupported("an address in a build without the `roce` feature"))
    }
}

#[derive(Debug)]
pub enum Capture {}

impl Capture {
    pub fn join(_: &Path) -> Result<Self> {
        Err(Unsupported("packet capture in a build without the `roce` feature"))
    }

    pub fn id(&self) -> u64 {
        match *self {}
    }

    pub fn has_every_host(&self) -> bool {
        match *self {}
    }

    pub fn admits_unmatched(&self, _: &[u8]) -> bool {
        match *self {}
    }

    pub fn record<'a>(&self, _: impl Iterator<Item = (&'a IpUdpFields, &'a [u8])>) {}
}
