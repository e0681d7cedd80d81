//! Parsing fault rules.

use bnxt_re::Faults;

const FILE: &str = r#"seed = 7

[[fault]]
on = "reg_mr"        # any control call
nth = 3
errno = "ENOMEM"

[[fault]]
on = "send"
nth = 100
status = "retry_exc_err"
"#;
const LINE: &str = "seed=7; on=reg_mr nth=3 errno=ENOMEM; on=send nth=100 status=retry_exc_err";

#[test]
fn a_file_is_the_same_as_its_line_however_it_was_saved() {
    for file in [FILE.to_owned(), FILE.replace('\n', "\r\n"), format!("\u{feff}\n\n{FILE}")] {
        let faults = Faults::from_toml(&file).unwrap();
        assert_eq!((faults.to_string().as_str(), faults), (LINE, LINE.parse().unwrap()));
    }
}

#[test]
fn every_kind_of_value_round_trips_through_the_one_line_syntax() {
    let file = r#"
        Chaos = 0x10
        [[FAULT]]
        partition = ["rank 0", "BNXT_RE1"]
        after = "1.5 s"
        for = "2min"
        [[FAULT]]
        on = "IBV_WR_RDMA_WRITE"
        qp = 0x1_0000
        probability = 1e-2
        status = "IBV_WC_REM_ACCESS_ERR"
        [[FAULT]]
        on = "ibv_create_qp"
        fatal = true"#;
    let faults = Faults::from_toml(file).unwrap();
    assert_eq!((faults.chaos, faults.rules().len()), (Some(16), 3));
    assert_eq!(faults.to_string().parse(), Ok(faults));
    let typed: Faults = r#"partition = ["rank 0", "rank 1"], for = 5 ms"#.parse().unwrap();
    assert_eq!(typed.to_string(), "partition=rank0,rank1 for=5ms");
}

#[test]
fn a_capital_b_is_bytes_and_a_small_one_bits() {
    // Two bytes a second is allowed, and two bits is under the minimum rate.
    for (unit, is_bytes) in [("MB/s", true), ("MBps", true), ("Mb/s", false), ("Mbps", false)] {
        let parsed = format!("bandwidth=0.000002{unit}").parse::<Faults>();
        let is_too_slow = parsed.as_ref().is_err_and(|it| it.to_string().contains("under a byte"));
        assert_eq!((parsed.is_ok(), is_too_slow), (is_bytes, !is_bytes), "{unit}");
    }
}

#[test]
fn an_error_gives_its_line_and_the_nearest_keyword() {
    for (right, wrong, message) in [
        ("seed", "sead", r#"line 1: "sead" is not a key of a fault file; the nearest is "seed""#),
        (
            "reg_mr",
            "regmr",
            r#"line 4: "regmr" is not a control call or an opcode; the nearest is "reg_mr""#,
        ),
        ("nth = 3", "nht = 3", r#"line 5: "nht" is not a key of a rule; the nearest is "nth""#),
        ("nth = 3", "nth = 0", "line 5: counting starts at 1"),
        ("nth = 3", "nth = -3", r#"line 5: "-3" is not a whole number"#),
        ("ENOMEM", "ENOMEN", r#"line 6: "ENOMEN" is not an errno; the nearest is "ENOMEM""#),
        ("nth = 100", "nth = 1\nevery = 2", "line 11: a rule has only one of `nth`, `every` and"),
        (
            "retry_exc_err",
            "retry_err",
            r#"line 11: "retry_err" is not an error status of this card; the nearest is "retry_exc_err""#,
        ),
        (r#""send""#, r#""create_cq""#, "line 8: a control call fails with an `errno`"),
        (r#"errno = "ENOMEM""#, "", "line 3: the rule has no effect"),
        (r#"errno = "ENOMEM""#, "delay = 5", r#"line 6: "5" is not a time, such as "5ms""#),
        (r#""send""#, "send", "line 9: this is not TOML"),
    ] {
        let error = Faults::from_toml(&FILE.replace(right, wrong)).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}

#[test]
fn a_rule_that_could_never_work_is_refused() {
    for (line, reason) in [
        ("status=rem_op_err", "needs `on`"),
        ("nth=2 port=down", "need `on`"),
        ("on=read rnr=2", "takes a receive"),
        ("on=recv status=rem_op_err", "loc_len_err or loc_prot_err"),
        ("on=send errno=EIO", "with a `status`"),
        ("on=reg_mr qp=5 errno=EIO", "an opcode"),
        ("on=send delay=1ms for=1s", "suit only"),
        ("on=send probability=1.5 rnr=1", "from 0 to 1"),
        ("on=send delay=1e400s", "time"),
        ("bandwidth=0MB/s", "under a byte"),
        ("send", "is not like"),
        (&"port=up;".repeat(257), "the limit is 256 rules"),
        (&" ".repeat(1 << 20), "the limit is 256 KiB"),
    ] {
        crate::support::says(line.parse::<Faults>().unwrap_err(), reason);
    }
}
