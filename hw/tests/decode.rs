//! Each layout's `Display`, on literal words.

use bnxt_re_hw::{Cqe, Doorbell, ReceiveHeader, SendHeader, Sge};

#[test]
fn send_headers() {
    for (words, text) in [
        ([0x0003_1100, 8, 0, 0], "SEND flags=[SIGNALLED | INLINE] slots=3 length=8"),
        ([0x77_0002_0002, 0, 0, 0], "SEND_WITH_INV flags=[] slots=2 invalidate=0x77 length=0"),
        (
            [0x2a_0004_0c05, 300, 0x1000, 0x501],
            "RDMA_WRITE_WITH_IMM flags=[FENCE | SOLICITED] slots=4 immediate=0x2a \
             address=0x1000 rkey=0x501 length=300",
        ),
        (
            [0x501_0000_0008, 0x1000, 2, 1],
            "CMP_AND_SWP flags=[] slots=3 address=0x1000 rkey=0x501 operand=0x2 compare=0x1",
        ),
        (
            [0x501_0003_000b, 0x1000, 5, 0],
            "FETCH_AND_ADD flags=[] slots=3 address=0x1000 rkey=0x501 operand=0x5",
        ),
        ([0x601_0000_000c, 0, 0, 0], "LOCAL_INV flags=[] slots=2 key=0x601"),
        (
            [0x2_0006_000e, 0x601_0000_0501, 0x1000, 64],
            "BIND flags=[] slots=2 window=0x601 region=0x501 access=[REMOTE_READ | REMOTE_WRITE] \
             mode=[TYPE_2] address=0x1000 length=64",
        ),
        ([0x0002_00ff, 0, 0, 0], "0xff flags=[] slots=2 address=0x0 rkey=0x0 length=0"),
    ] {
        assert_eq!(SendHeader(words.map(u64::to_le)).to_string(), text);
    }
}

#[test]
fn receives_and_scatter_entries() {
    let header = ReceiveHeader::from_words([0x0003_0080, 17].map(u64::to_le));
    assert_eq!(header.to_string(), "RECEIVE slots=3 tag=17");
    let sge = Sge::from_words([0x1000, 0x40_0000_0501].map(u64::to_le));
    assert_eq!(sge.to_string(), "SGE address=0x1000 lkey=0x501 length=64");
}

#[test]
fn cqes() {
    for (words, text) in [
        ([0xab, 5, 0, 0x0701], "REQUESTER phase=1 handle=0xab status=REMOTE_ACCESS index=5"),
        (
            [0x2a_0000_0100, 0xab, 0, 0x9_0002_0002],
            "RC_RECEIVE phase=0 handle=0xab length=256 immediate=0x2a status=OK tag=9",
        ),
        (
            [0x601_0000_0000, 0xab, 0, 0x0004_0003],
            "RC_RECEIVE phase=1 handle=0xab length=0 invalidated=0x601 status=OK tag=0",
        ),
        (
            [0x7777_c030, 0xab, 0x2345 << 48, 0x0100_0003_0020_0205],
            "UD_RECEIVE phase=1 handle=0xab length=48 source_qp=0x12345 network=IPV4 \
             status=LOCAL_LENGTH tag=3",
        ),
        ([0xab, 0x0004_0002, 0, 0x1d], "TERMINAL phase=1 handle=0xab sq_index=2 rq_index=4"),
        ([0, 0, 0, 0x1e], "CUT_OFF phase=0 handle=0x0"),
    ] {
        assert_eq!(Cqe::from_words(words.map(u64::to_le)).to_string(), text);
    }
}

#[test]
fn doorbells() {
    for (word, text) in [
        (0x040a_0069_0100_0002, "SQ id=0xa0069 index=2 epoch=1 toggle=0"),
        (0x340b_0063_0400_0004, "SRQ_ARM id=0xb0063 index=4 epoch=0 toggle=2"),
        (0x6409_0023_0000_0000, "CQ_ARM_ANY id=0x90023 index=0 epoch=0 toggle=0"),
    ] {
        assert_eq!(Doorbell::from_bits(word).to_string(), text);
    }
}
