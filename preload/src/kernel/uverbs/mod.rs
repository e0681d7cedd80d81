//! `/dev/infiniband/uverbsN`: the kernel driver's side of Broadcom's own provider.
//!
//! The descriptor is a memfd, so the provider's `mmap` needs no hook, and its `ioctl` fails in
//! the way that sends libibverbs to `write`.

mod abi;
mod command;
mod context;
mod describe;
mod doorbells;
mod events;
mod handles;
mod inherited;
mod queues;
mod resources;
#[cfg(target_arch = "x86_64")]
mod store;

use super::nodes::{self, Node};
use crate::runtime::system_call::as_system_call;
use bnxt_re_emulator::RunningNic;
use command::{Command, Outcome};
use context::Context;
use doorbells::Trap;
use nix::errno::Errno;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

/// An open node. Closing it stops its NIC.
pub struct Uverbs {
    context: Arc<Context>,
    _trap: Trap,
    _running: RunningNic,
}

impl Uverbs {
    fn start(device: usize, inherited: Option<&Context>) -> Outcome<Self> {
        let running = crate::device::settings::open_nic(device)
            .inspect_err(|error| eprintln!("bnxt-re: {error}"))?;
        let (trap, pages) = Trap::set(&running)?;
        let context = Context::new(device, Arc::clone(&running), pages, inherited);
        Ok(Self { context: Arc::new(context), _trap: trap, _running: running })
    }
}

/// Opens the node of device number `device`.
pub fn open(device: usize) -> Result<RawFd, Errno> {
    let start = || -> Outcome<RawFd> {
        let node = Uverbs::start(device, None)?;
        Ok(nodes::install(node.context.pages.try_clone()?.into(), Arc::new(node)))
    };
    as_system_call(start).map_err(|failure| failure.errno())
}

impl Node for Uverbs {
    fn write(&self, descriptor: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize, Errno> {
        let serve = |node: &Self| node.context.serve(Command::parse(bytes)?);
        let outcome = as_system_call(|| match self.context.nic.check_owner() {
            Ok(()) => serve(self),
            Err(_) => serve(&*inherited::own_node(descriptor.as_raw_fd())?),
        });
        outcome.map(|()| bytes.len()).map_err(|failure| failure.errno())
    }
}
