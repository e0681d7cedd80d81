//! Says how to allow user namespaces where they are forbidden.

use anyhow::{Error, anyhow};
use std::fs;
use std::io;

const CONTAINER: &str = "docker run --security-opt seccomp=unconfined \
                         --security-opt apparmor=unconfined --security-opt systempaths=unconfined";
/// Each sysctl that can forbid them, with a value that does and one that does not.
const SYSCTLS: [(&str, &str, &str); 3] = [
    ("user.max_user_namespaces", "0", "16384"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
];

/// The command that lifts the restriction, given a way to read `/proc`.
fn remedy(read: impl Fn(&str) -> Option<String>) -> String {
    // A container sees the machine's sysctls, but its own filter is the first obstacle.
    let is_filtered = read("self/status").is_some_and(|status| status.contains("Seccomp:\t2"));
    let forbids = |&(name, forbidding, _): &(&str, &str, &str)| {
        read(&format!("sys/{}", name.replace('.', "/"))).is_some_and(|it| it.trim() == forbidding)
    };
    match SYSCTLS.into_iter().find(forbids).filter(|_| !is_filtered) {
        Some((name, _, allowing)) => format!("sudo sysctl {name}={allowing}"),
        None => CONTAINER.into(),
    }
}

/// An error for a step that a sandbox may forbid.
pub fn explain(action: &str, error: impl Into<io::Error>) -> Error {
    use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem, StorageFull};
    let error = error.into();
    // ENOSPC means that a limit on namespaces has been reached.
    if ![PermissionDenied, ReadOnlyFilesystem, StorageFull].contains(&error.kind()) {
        return anyhow!("cannot {action}: {error}");
    }
    anyhow!(
        "cannot {action}: {error}. --hosts needs user namespaces, which this allows:\n\n    {}\n\n\
         Without them, NICs can still have addresses on loopback: \
         --address 127.0.0.2 --address 127.0.0.3",
        remedy(|path| fs::read_to_string(format!("/proc/{path}")).ok())
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ubuntus_restriction_is_named_except_in_a_container() {
        let ubuntu = |status: &str| {
            remedy(|path| match path {
                "self/status" => Some(status.into()),
                "sys/user/max_user_namespaces" => Some("63000\n".into()),
                _ => Some("1\n".into()),
            })
        };
        let expected = "sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0";
        assert_eq!(ubuntu("Seccomp:\t0\n"), expected);
        assert!(ubuntu("Seccomp:\t2\n").starts_with("docker run "));
    }
}
