//! rdma-core's pingpongs between two hosts.

use crate::harness::{Lab, Stack, free_port};
use crate::network::{self, Family};

#[test]
fn rc_and_ud_on_each_family() {
    for (family, stack) in [(Family::V4, Stack::Debian), (Family::V6, Stack::Conda)] {
        let hosts = network::pair(family);
        // The programs' own TCP connection is on IPv4.
        let meeting = |number| format!("198.51.100.{number}");
        for (number, host) in (1..).zip(&hosts) {
            host.administer(&format!("ip address add {}/24 dev eth0", meeting(number)));
        }
        let [near, far] = hosts.each_ref().map(|host| Lab::new(stack).on(host));
        for tool in ["ibv_rc_pingpong -s 100000 -m 4096", "ibv_ud_pingpong -s 4096"] {
            let port = free_port();
            let line = format!("{tool} -c -g 3 -n 64 -p {port}");
            let server = far.start(&line).listening_on(port);
            for end in [near.run(&format!("{line} {}", meeting(2))), server.finish()] {
                assert!(end.output.contains("64 iters") && !end.output.contains("invalid data"));
                assert!(end.counters.served.sends == 64 && end.counters.packets_received >= 64);
            }
        }
    }
}
