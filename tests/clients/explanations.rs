//! Real libraries probe for features and flush their queues. When one then fails for another
//! reason, that reason must come first.

use crate::harness::{Finished, Lab, Stack, free_port};

const HEADING: &str = "often harmless";

/// Checks that the first explanation has `cause`, and that each of `harmless` comes only under the
/// heading, and only once.
#[track_caller]
fn assert_leads_with(run: &Finished, cause: &str, harmless: &[&str]) {
    let (failures, rest) = run.output.split_once(HEADING).expect("a heading");
    let first = failures.lines().find(|line| line.starts_with("bnxt-re: bnxt_re0 of"));
    assert!(first.is_some_and(|line| line.contains(cause)), "{first:?}");
    assert!(!failures.contains("EOPNOTSUPP"));
    for words in harmless {
        assert_eq!((failures.matches(words).count(), rest.matches(words).count()), (0, 1));
    }
}

#[test]
fn libfabric_searches_for_the_inline_limit() {
    let (lab, port) = (Lab::new(Stack::Debian), free_port());
    let line = "fi_pingpong -p verbs -e msg -I 20 -S 64";
    let _server = lab.start(&format!("{line} -B {port}")).listening_on(port);
    let fault = "env 'BNXT_RE_FAULTS=on=send nth=5 status=rem_op_err'";
    let run = lab.start(&format!("{fault} {line} -P {port} 127.0.0.1")).wait();
    assert_leads_with(&run, "failed with REM_OP_ERR", &["max_inline_data is", "query_ece"]);
}

#[test]
fn ucx_probes_for_features() {
    let lab = crate::ucx::lab(Stack::Conda, "rc_verbs,ud_verbs");
    let port = free_port();
    let _server = lab.start(&format!("ucx_perftest -p {port}")).listening_on(port);
    // The tool hangs after an error. Its explanations go to a file, which shows when to stop it.
    let diagnostics = "BNXT_RE_EXPLAIN=1 BNXT_RE_FAULTS=\"on=read status=rem_access_err\"";
    let line = format!("ucx_perftest 127.0.0.1 -p {port} -n 10 -w 1 -t ucp_get -s 65536");
    let live = || std::fs::read_to_string(lab.path().join("live")).unwrap_or_default();
    let client = lab.start(&format!("sh -c '{diagnostics} exec {line} 2>live'"));
    let run = client.until("fail", |_| live().contains("REM_ACCESS_ERR")).stop();
    assert_leads_with(&run, "failed with REM_ACCESS_ERR", &["reg_dmabuf_mr", "query_ece"]);
}

#[test]
fn rping_disconnects_and_then_calls_the_wrong_port() {
    let lab = Lab::new(Stack::Debian);
    let _server = lab.start("rping -s -P -a 127.0.0.1").listening_on_cm(&lab);
    let call = "rping -c -C 1 -a 127.0.0.1";
    let run = lab.start(&format!("sh -c '{call}; {call}; {call} -p 7175'")).wait();
    let cause = "REJECTED: nothing listens at 127.0.0.1:7175";
    assert_leads_with(&run, cause, &["query_ece", "set_ece", "WR_FLUSH_ERR"]);
}
