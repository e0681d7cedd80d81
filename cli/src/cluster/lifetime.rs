//! Starting the controller, and leaving nothing of a cluster behind.
//!
//! The launcher and the controller each clear up after the other's death. The kernel frees the
//! namespaces, with their links and mounts, once no process is left in them.

use super::controller::{Controller, Plan};
use super::namespaces::{self, Namespace};
use super::{Cluster, control, processes};
use crate::run::helper::{Helper, await_end};
use crate::text::warning;
use anyhow::{Context, Result};
use nix::sys::prctl::set_child_subreaper;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

/// What the launcher sends once it has mapped the ids.
const MAPPED: u8 = 1;

/// The launcher's hold on its cluster, which ends when this is dropped.
pub struct Running {
    pub cluster: Cluster,
    controller: Helper,
    user: Namespace,
}

impl Running {
    /// Returns once every host's links are up.
    pub fn start(plan: &Plan) -> Result<Self> {
        // Without this list, no process could be found to be killed.
        crate::process::processes()?;
        let controller = Helper::start(c"rdma-cluster", |launcher| control_cluster(plan, launcher))
            .context("cannot start the cluster's controller")?;
        control::receive_reply::<()>(controller.socket())?;
        namespaces::map_ids(controller.id())?;
        let user = Namespace::of(format!("/proc/{}", controller.id()), "user")?;
        let running = Self { cluster: Cluster { folder: plan.folder.clone() }, controller, user };
        let mut socket = running.controller.socket();
        socket.write_all(&[MAPPED])?;
        control::receive_reply::<()>(socket).context("cannot start the cluster")?;
        Ok(running)
    }

    /// A socket that hangs up if the controller dies.
    pub fn controller_socket(&self) -> BorrowedFd<'_> {
        self.controller.socket().as_fd()
    }

    /// Ends the cluster. Fails if its controller, and so its network, has not lasted until now.
    pub fn end(mut self) -> Result<()> {
        self.controller.end().context("the cluster has lost its controller")
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Err(error) = self.controller.end() {
            warning!("{error}");
        }
        if let Err(error) = processes::kill_cluster(&self.user) {
            warning!("cannot end the cluster: {error:#}");
        }
    }
}

/// The controller's life.
fn control_cluster(plan: &Plan, mut launcher: &UnixStream) {
    // It adopts its disconnectors, since a container's init may not reap them.
    let _ = set_child_subreaper(true);
    let _ = control::reply(launcher, namespaces::unshare_user(), &[]);
    let mut message = [0];
    if launcher.read_exact(&mut message).is_err() {
        let _ = std::fs::remove_dir_all(&plan.scratch);
    }
    let ([MAPPED], Ok(user)) = (message, Namespace::of("/proc/self", "user")) else { return };
    match Controller::new(plan, &user) {
        Err(error) => _ = control::reply::<()>(launcher, Err(error), &[]),
        Ok(mut controller) => {
            let _ = control::reply(launcher, Ok(()), &[]);
            if let Err(error) = controller.serve(launcher) {
                warning!("the cluster has failed: {error:#}");
                drop(controller);
                let _ = processes::kill_cluster(&user);
            }
        }
    }
    if await_end(launcher) {
        let _ = processes::kill_cluster(&user);
        let _ = std::fs::remove_dir_all(&plan.scratch);
    }
}
