//! What is open to the network, and to whom.

use crate::harness::{Lab, Stack};
use crate::network::{self, Family};

#[test]
fn a_device_with_no_address_opens_no_udp_socket() {
    for family in [Family::V4, Family::V6] {
        let [_, _, host] = &network::bridged(family);
        let lab = Lab::new(Stack::Debian).inside(host).options("--pcap local.pcap");
        assert_eq!(lab.run("sh -c 'id -u; hostname'").output, "65534\nhost3\n");
        let _server = lab.start("ibv_rc_pingpong -g 3").listening_on(18515);
        assert_eq!(host.administer("ss -Hanuw"), "");
    }
}

#[test]
fn a_destination_with_no_route_is_refused() {
    let [_, _, host] = &network::bridged(Family::V4);
    let lab = Lab::new(Stack::Debian).on(host);
    crate::conformance::compile(&lab, &["tests/conformance/cases/refusals.c"]);
    assert!(lab.run("./cases destination_must_be_reachable").output.contains("1 passed"));
}
