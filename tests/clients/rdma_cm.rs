//! Programs that connect through librdmacm.

use crate::conformance;
use crate::harness::{Finished, Lab, Stack, free_port, source};
use bnxt_re::Traffic;

pub fn serve(lab: &Lab, server: &str, client: &str) -> (Finished, Finished) {
    let server = lab.start(server).listening_on_cm(lab);
    let client = lab.run(client);
    (server.finish(), client)
}

/// Runs rping's client for 20 rounds. In rdma-core 65 it can hang after its last call: one thread
/// sees an event, and then waits for it, while another destroys the id and the event with it.
pub fn call_with_rping(lab: &Lab, stack: Stack, options: &str) -> Finished {
    let client = lab.start(&format!("stdbuf -oL rping -c -d -V -C 20 {options}"));
    let client = client.until("get to its end", |it| it.output().contains("destroy cm_id"));
    if stack == Stack::Conda { client.finish_or_stop() } else { client.finish() }
}

/// The request counters of the server and the client, with each build of rdma-core.
fn on_both_stacks(server: &str, client: &str) -> [(Traffic, Traffic); 2] {
    Stack::BOTH.map(|stack| {
        let (server, client) = serve(&Lab::new(stack), server, client);
        (server.counters.requested, client.counters.requested)
    })
}

#[test]
fn rping() {
    for options in ["-a 127.0.0.1", "-a ::1", "-a 127.0.0.1 -q -S 60000"] {
        for stack in Stack::BOTH {
            let lab = Lab::new(stack);
            let server = lab.start(&format!("rping -s -V -C 20 {options}"));
            let server = server.listening_on_cm(&lab);
            let client = call_with_rping(&lab, stack, options).counters.requested;
            let server = server.finish().counters.requested;
            assert_eq!((server.reads, server.writes, client.sends), (20, 20, 40), "{options}");
        }
    }
}

#[test]
fn ucmatose() {
    for options in ["", "-m -t 32 -a 14", "-P ib"] {
        let line = format!("ucmatose -c 8 -C 10 {options}");
        for (server, client) in on_both_stacks(&line, &format!("{line} -s 127.0.0.1")) {
            assert_eq!((server.sends, client.sends), (80, 80), "{line}");
        }
    }
}

#[test]
fn udaddy() {
    for address in ["127.0.0.1", "127.0.0.9"] {
        let [server, client] =
            ["-b", "-s"].map(|role| format!("udaddy -c 2 -C 10 {role} {address}"));
        for (server, client) in on_both_stacks(&server, &client) {
            assert_eq!((server.sends, client.sends), (20, 20));
        }
    }
}

#[test]
fn rdma_server_and_client() {
    for (server, client) in on_both_stacks("rdma_server", "rdma_client -s 127.0.0.1") {
        assert_eq!((server.sends, client.sends), (1, 1));
    }
}

#[test]
fn rsockets() {
    // With `-T async` the client takes the server's hang-up for an error, if it is slow to read.
    for program in ["rstream -T verify", "rstream -T verify -T blocking", "riostream -T verify"] {
        let line = format!("{program} -S 40000 -C 10 -I 5");
        let [server, client] = ["-b", "-s"].map(|role| format!("{line} {role} 127.0.0.1"));
        for (server, client) in on_both_stacks(&server, &client) {
            assert!(server.bytes.min(client.bytes) >= 2_000_000 && client.writes >= 50, "{line}");
        }
    }
}

#[test]
fn the_librarys_calls_one_by_one() {
    for stack in Stack::BOTH {
        let lab = Lab::new(stack);
        lab.compile("calls", &["tests/clients/programs/rdma_cm.c"], "-lrdmacm -libverbs");
        assert_eq!(lab.run("./calls").counters.served.sends, 1);
    }
}

/// Compiles the cases of `cm/`, which Linux passes too, as `./cases`.
fn compile_rules(lab: &Lab) {
    let cases =
        ["tests/clients/cm/addresses.c", "tests/clients/cm/states.c", "tests/clients/cm/terms.c"];
    let flags = format!("-I{} -lrdmacm -libverbs", source("tests/conformance").display());
    lab.compile("cases", &[conformance::HARNESS, &cases].concat(), &flags);
}

#[test]
fn every_refusal_and_event_is_linuxs() {
    for stack in Stack::BOTH {
        let lab = Lab::new(stack);
        compile_rules(&lab);
        let (others, finished) = conformance::run(&lab);
        assert_eq!(others, [""; 0]);
        assert!(finished.output.contains("19 passed"));
    }
}

#[test]
fn a_privileged_port_works_and_is_warned_of() {
    let lab = Lab::new(Stack::Debian).options("--check");
    let line = "rping -C 1 -a 127.0.0.1 -p 1023";
    let (server, client) = serve(&lab, &format!("{line} -s"), &format!("{line} -c"));
    assert!(server.output.contains("rdma_cm port 1023 is a privileged port"));
    assert!(server.output.contains("CAP_NET_BIND_SERVICE"));
    assert!(!client.output.contains("privileged port"));
}

#[test]
fn fio() {
    let job = "fio --name=job --ioengine=rdma --port=8998 --bs=64k --size=4m";
    // fio asks for no RNR retries, so its server must post every receive at the start.
    let server = format!("{job} --rw=read --iodepth=64");
    let run = |verb: &str| {
        let client = format!("{job} --rw=write --iodepth=4 --hostname=127.0.0.1 --verb={verb}");
        serve(&Lab::new(Stack::Debian), &server, &client).1.counters.requested
    };
    assert_eq!(run("write").writes, 64);
    assert_eq!(run("read").reads, 64);
    assert!(run("send").sends >= 64);
}

#[test]
fn qperf() {
    let (lab, port) = (Lab::new(Stack::Debian), free_port());
    let _server = lab.start(&format!("qperf -lp {port}")).listening_on(port);
    let run = |test: &str| {
        let client = lab.run(&format!("qperf 127.0.0.1 -lp {port} -cm1 -t 1 {test}"));
        assert!(client.output.contains("/sec") || client.output.contains("latency"));
        client.counters.requested
    };
    assert!(run("rc_lat").sends > 0);
    assert!(run("rc_bw").sends > 0);
    assert!(run("rc_rdma_read_bw").reads > 0);
    assert!(run("rc_rdma_write_lat").writes > 0);
    assert!(run("rc_compare_swap_mr").atomics > 0);
}
