//! Starting the controller, and leaving nothing of a cluster behind.
//!
//! The launcher and the controller each clear up after the other's death. The kernel frees the
//! namespaces, with their links and mounts, once no process is left in them.

use super::controller::{Controller, Plan};
use super::namespaces::{self, Namespace};
use super::{Cluster, control, processes};
use crate::run::fork_off;
use crate::text::warning;
use anyhow::{Context, Result};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, setsid};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

/// The launcher's hold on its cluster, which ends when this is dropped.
pub struct Running {
    pub cluster: Cluster,
    controller: Pid,
    socket: UnixStream,
    user: Option<Namespace>,
}

impl Running {
    /// Returns once every host's links are up.
    pub fn start(plan: &Plan) -> Result<Self> {
        // Without this list, no process could be found to be killed.
        crate::process::parents()?;
        let (socket, launcher) = UnixStream::pair()?;
        let mut socket = Some(socket);
        let controller = fork_off(|| {
            socket = None;
            control_cluster(plan, &launcher);
        });
        drop(launcher);
        let mut running = Self {
            cluster: Cluster { folder: plan.folder.clone() },
            controller: controller.context("cannot start the cluster's controller")?,
            socket: socket.expect("only the copy closes it"),
            user: None,
        };
        control::receive_reply::<()>(&running.socket)?;
        namespaces::map_ids(running.controller)?;
        running.user = Some(Namespace::of(format!("/proc/{}", running.controller), "user")?);
        running.socket.write_all(&[0])?;
        control::receive_reply::<()>(&running.socket).context("cannot start the cluster")?;
        Ok(running)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.user.is_some() {
            let _ = self.socket.write_all(&[0]);
        }
        let _ = self.socket.shutdown(Shutdown::Write);
        let _ = waitpid(self.controller, None);
        if let Some(Err(error)) = self.user.as_ref().map(processes::kill_cluster) {
            warning!("cannot end the cluster: {error:#}");
        }
    }
}

/// The controller's life. The launcher sends one byte once it has mapped the ids, and another to end
/// the cluster. If it closes the socket in between, it has been killed.
fn control_cluster(plan: &Plan, mut launcher: &UnixStream) {
    // A SIGKILL for the launcher's process group, or for every `bnxt-re`, must spare this process.
    let _ = setsid();
    let _ = nix::sys::prctl::set_name(c"rdma-cluster");
    let _ = control::reply(launcher, namespaces::unshare_user(), &[]);
    let is_mapped = launcher.read_exact(&mut [0]).is_ok();
    let (true, Ok(user)) = (is_mapped, Namespace::of("/proc/self", "user")) else { return };
    match Controller::new(plan, &user) {
        Err(error) => _ = control::reply::<()>(launcher, Err(error), &[]),
        Ok(mut controller) => {
            let _ = control::reply(launcher, Ok(()), &[]);
            if let Err(error) = controller.serve(launcher) {
                warning!("the cluster has failed: {error:#}");
                let _ = processes::kill_cluster(&user);
            }
        }
    }
    if launcher.read_exact(&mut [0]).is_err() {
        let _ = processes::kill_cluster(&user);
        let _ = std::fs::remove_dir_all(&plan.scratch);
    }
}
