//! `bnxt-re run --hosts`: a cluster of hosts on this machine, made of namespaces.
//!
//! The launcher forks a `controller`, which makes a user namespace and, inside it, each `host` and
//! the `switch` between them. Other commands reach the controller through a [`Cluster`].
//!
//! | File | Job |
//! | --- | --- |
//! | `topology` | The names and addresses of hosts and NICs |
//! | `control` | The requests to the controller |
//! | `lifetime` | Starting the controller, and leaving nothing behind |
//! | `faults` | Which links and hosts are down, and until when |
//! | `switch`, `netlink` | Bridges, cables and partitions |
//! | `namespaces`, `permission` | Making and joining namespaces, and why that may be forbidden |
//! | `resolver`, `sysfs` | What is mounted on a host |
//! | `processes` | Killing the processes of a host or of the cluster |

mod control;
mod controller;
mod faults;
mod host;
mod lifetime;
mod namespaces;
mod netlink;
mod permission;
mod processes;
mod resolver;
mod router;
mod switch;
mod sysfs;
mod topology;

pub use control::Entry;
pub use controller::Plan;
pub use lifetime::Running;
pub use sysfs::print_tree_root;
pub use topology::{Topology, host_at, host_name};

use anyhow::Result;
use bnxt_re::Fabric;
use bnxt_re_diag::{ClusterRule, HostFabric};
use control::Request;

/// A running cluster. Its folder holds the controller's socket and each host's fabric, and is itself
/// the fabric on which ranks meet.
pub struct Cluster {
    folder: Fabric,
}

impl Cluster {
    /// The cluster whose folder this is, if it is one's.
    pub fn of(folder: &Fabric) -> Option<Self> {
        folder.path().join(control::SOCKET).exists().then(|| Self { folder: folder.clone() })
    }

    /// Whether the controller is there. A folder is left if it is killed together with the launcher.
    pub fn is_running(&self) -> bool {
        control::connect(self.folder.path()).is_ok()
    }

    /// Each host's fabric, by the host's number.
    pub fn hosts(&self) -> Result<Vec<HostFabric>> {
        Ok(HostFabric::all_in(self.folder.path())?)
    }

    /// What a process needs to move to a host, which is given by name or by address.
    pub fn entry(&self, host: &str) -> Result<Entry> {
        control::ask_for_entry(self.folder.path(), host)
    }

    /// Carries out rules on the links and hosts. Those without `after` have acted on return.
    pub fn inject(&self, rules: &[ClusterRule]) -> Result<()> {
        let texts: Vec<_> = rules.iter().map(|rule| &*rule.text).collect();
        control::ask(self.folder.path(), &Request::Inject(texts.join(";")))
    }

    /// Forgets those rules, restores every link and powers every host on.
    pub fn clear(&self) -> Result<()> {
        control::ask(self.folder.path(), &Request::Clear)
    }
}
