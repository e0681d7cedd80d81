//! Has the C compiler compare our structs with each version's headers.

use crate::harness::{Lab, Stack};
use bnxt_re_verbs::abi::{self, Layout};

/// Structs and fields that rdma-core 44 lacks. Each such field comes after all that it has.
const NEWER: [&str; 3] = ["struct ibv_mr_init_attr", "active_speed_ex", "wr_flush"];

fn assertions(&Layout { c_type, size, fields }: &Layout, stack: Stack) -> Vec<String> {
    let is_known = |name| stack == Stack::Conda || !NEWER.contains(&name);
    // This one grows at its front, so its offsets count from the end.
    let from_end = c_type == "struct verbs_context";
    let shift = if from_end { format!("sizeof({c_type}) - {size}") } else { "0".into() };
    let mut conditions = Vec::new();
    for &(name, offset, size) in fields.iter().filter(|field| is_known(field.0)) {
        let name = name.trim_start_matches("r#");
        // The extended CQ repeats the plain one's fields, which the offsets after them confirm.
        if name.starts_with("_compat") || !(name.starts_with('_') || name == "base") {
            conditions.push(format!("offsetof({c_type}, {name}) == {shift} + {offset}"));
            conditions.push(format!("sizeof((({c_type} *)0)->{name}) == {size}"));
        }
    }
    if !from_end && fields.iter().all(|field| is_known(field.0)) {
        conditions.push(format!("sizeof({c_type}) == {size}"));
    }
    conditions.retain(|_| is_known(c_type));
    conditions.iter().map(|test| format!("_Static_assert({test}, \"{test}\");\n")).collect()
}

#[test]
fn our_structs_match_the_headers() {
    for stack in Stack::BOTH {
        let layouts = [abi::attributes::LAYOUTS, abi::objects::LAYOUTS, abi::work::LAYOUTS];
        let all = layouts.into_iter().flatten().flat_map(|layout| assertions(layout, stack));
        let program = format!("#include <infiniband/verbs.h>\n{}", all.collect::<String>());
        let lab = Lab::new(stack);
        let file = lab.path().join("layouts.c");
        std::fs::write(&file, program).unwrap();
        lab.compile("layouts.o", &[file.to_str().unwrap()], "-c");
    }
}
