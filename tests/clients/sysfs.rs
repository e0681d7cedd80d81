//! What ordinary programs find in `/sys` and `/dev`.

use crate::harness::{Lab, Stack};

#[test]
fn every_device_is_listed() {
    let lab = Lab::new(Stack::Debian).options("--devices 2");
    assert_eq!(lab.run("ls /sys/class/infiniband").output, "bnxt_re0\nbnxt_re1\n");
    assert_eq!(lab.run("ls /dev/infiniband").output, "rdma_cm\nuverbs0\nuverbs1\n");
}
