//! An ACK that waits for a reply is sent, whatever the responder does instead.

use super::ends::{self, Case};
use crate::network::{self, Family};

#[test]
fn a_send_succeeds_however_its_receiver_leaves() {
    let hosts = network::pair(Family::V4);
    let labs = hosts.each_ref().map(|host| ends::lab(Some(host)));
    for how in "exit _exit exit_group execlp fexecve execve destroy error stay".split(' ') {
        let case = Case::new("leaving", hosts[1].address(), &format!("LEAVE={how}"));
        let [requester, _] = case.run(labs.each_ref());
        assert_eq!(requester.counters.requested.sends, 301, "{how}");
    }
}
