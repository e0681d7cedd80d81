//! A rule that removes a device.

use crate::conformance;
use crate::harness::{Lab, Stack, source};
use crate::nic_faults::script;

#[test]
fn verbs_and_rdma_cm_answer_as_linuxs_do() {
    for stack in Stack::BOTH {
        for driver in ["native", "stock"] {
            let lab = Lab::new(stack).options(&format!("--devices 2 --driver {driver}"));
            let sources = [conformance::HARNESS, &["tests/clients/cm/removal.c"]].concat();
            let flags = format!("-I{} -lrdmacm -libverbs", source("tests/conformance").display());
            lab.compile("cases", &sources, &flags);
            assert!(lab.run("./cases").output.contains("4 passed, 0 failed"));
            let case = "a_context_gets_device_fatal_and_then_only_eio";
            let allowed = lab.run(&format!("env RDMAV_ALLOW_DISASSOC_DESTROY=1 ./cases {case}"));
            assert!(allowed.output.contains("1 passed, 0 failed"));
        }
    }
}

#[test]
fn no_tool_lists_the_device_until_the_rule_ends() {
    let text = "show() {
            echo $(ls /sys/class/infiniband) $(ibv_devices | grep -o 'bnxt_re.') \
                $(rdma dev | grep -o 'bnxt_re.')
        }
        show; fault remove=true; show; fault --clear; show";
    for driver in ["native", "stock"] {
        let options = format!("--devices 2 --driver {driver} --fault remove=true,device=bnxt_re0");
        let expected =
            ["bnxt_re1", "", "bnxt_re0 bnxt_re1"].map(|it| [it; 3].join(" ").trim().to_owned());
        assert_eq!(script(&Lab::new(Stack::Debian).options(&options), text), expected);
    }
}

#[test]
fn a_peer_on_another_host_is_disconnected_and_can_call_again_later() {
    let text = "serve() {
            ./bnxt-re on host1 -- stdbuf -oL rping -s -d \"$@\" >server 2>&1 &
            until grep -qs rdma_listen server; do sleep 0.02; done
        }
        serve; stdbuf -oL rping -c -d -a host1 >client 2>&1 &
        until grep -qs 'rdma write comp' server; do sleep 0.02; done
        fault remove=true host=host1
        until grep -q DEVICE_REMOVAL server && grep -q DISCONNECTED client; do sleep 0.02; done
        grep -c DEVICE_REMOVAL client || true
        fault --clear; rm server
        serve -p 7175 -C 3; rping -c -v -V -C 3 -p 7175 -a host1 2>&- | grep -c 'ping data'";
    assert_eq!(script(&Lab::new(Stack::Debian).options("--hosts 2"), text), ["0", "3"]);
}
