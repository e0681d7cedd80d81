// The benchmark's loops in C: `plain CASE ROUNDS`. Each round makes one post and one poll.
// With -DKEPT the work request is filled in once, as perftest does, and a round sets only its id.
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>

#ifdef KEPT
#define EACH_ROUND(declarations, round) declarations for (uint64_t id = 0; id < rounds; id++) { round }
#else
#define EACH_ROUND(declarations, round) for (uint64_t id = 0; id < rounds; id++) { declarations round }
#endif

struct queues {
    struct ibv_qp *qp;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    uint64_t remote_addr;
    uint32_t rkey;
};

static inline uint64_t poll_one(struct ibv_cq *cq) {
    struct ibv_wc wc;
    if (ibv_poll_cq(cq, 1, &wc) != 1 || wc.status != IBV_WC_SUCCESS)
        abort();
    return wc.wr_id;
}

static inline uint64_t sends(struct queues *q, uint64_t rounds, int opcode, int flags) {
    uint64_t sum = 0;
    EACH_ROUND(
        struct ibv_sge sge = ((struct ibv_sge){(uintptr_t)q->mr->addr, q->mr->length, q->mr->lkey});
        struct ibv_send_wr wr = ((struct ibv_send_wr){
            .sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED | flags});
        if (opcode == IBV_WR_RDMA_WRITE) {
            wr.wr.rdma.remote_addr = q->remote_addr;
            wr.wr.rdma.rkey = q->rkey;
        },
        struct ibv_send_wr *bad;
        wr.wr_id = id;
        if (ibv_post_send(q->qp, &wr, &bad))
            abort();
        sum += poll_one(q->cq);
    )
    return sum;
}

static uint64_t receives(struct queues *q, uint64_t rounds) {
    uint64_t sum = 0;
    EACH_ROUND(
        struct ibv_sge sge = ((struct ibv_sge){(uintptr_t)q->mr->addr, q->mr->length, q->mr->lkey});
        struct ibv_recv_wr wr = ((struct ibv_recv_wr){.sg_list = &sge, .num_sge = 1});,
        struct ibv_recv_wr *bad;
        wr.wr_id = id;
        if (ibv_post_recv(q->qp, &wr, &bad))
            abort();
        sum += poll_one(q->cq);
    )
    return sum;
}

static uint64_t chains(struct queues *q, uint64_t rounds) {
    enum { CHAIN = 16 };
    uint64_t sum = 0;
    EACH_ROUND(
        struct ibv_sge sges[CHAIN];
        struct ibv_send_wr wrs[CHAIN];
        for (int i = 0; i < CHAIN; i++) {
            sges[i] = ((struct ibv_sge){(uintptr_t)q->mr->addr, q->mr->length, q->mr->lkey});
            wrs[i] = ((struct ibv_send_wr){
                .next = i + 1 < CHAIN ? &wrs[i + 1] : NULL, .sg_list = &sges[i], .num_sge = 1,
                .opcode = IBV_WR_RDMA_WRITE, .send_flags = i + 1 < CHAIN ? 0 : IBV_SEND_SIGNALED,
                .wr.rdma = {q->remote_addr, q->rkey}});
        },
        struct ibv_send_wr *bad;
        wrs[CHAIN - 1].wr_id = id;
        if (ibv_post_send(q->qp, wrs, &bad))
            abort();
        sum += poll_one(q->cq);
    )
    return sum;
}

__attribute__((noipa)) static uint64_t run(struct queues *q, const char *name, uint64_t rounds) {
    if (!strcmp(name, "send"))
        return sends(q, rounds, IBV_WR_SEND, 0);
    if (!strcmp(name, "inline"))
        return sends(q, rounds, IBV_WR_SEND, IBV_SEND_INLINE);
    if (!strcmp(name, "write"))
        return sends(q, rounds, IBV_WR_RDMA_WRITE, 0);
    if (!strcmp(name, "chain"))
        return chains(q, rounds);
    return receives(q, rounds);
}

int main(int argc, char **argv) {
    static char bytes[64];
    assert(argc == 3);
    struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_cq *cq = ibv_create_cq(context, 256, NULL, NULL, 0);
    struct ibv_qp_init_attr init = {
        .send_cq = cq, .recv_cq = cq, .cap = {128, 128, 1, 1, 64}, .qp_type = IBV_QPT_RC};
    struct ibv_mr *mr = ibv_reg_mr(pd, bytes, sizeof bytes, IBV_ACCESS_LOCAL_WRITE);
    struct queues queues = {ibv_create_qp(pd, &init), cq, mr, 4096, 1};
    uint64_t rounds = atoi(argv[2]);
    return run(&queues, argv[1], rounds) != rounds * (rounds - 1) / 2;
}
