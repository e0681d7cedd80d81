// A libibverbs with one device, null0, which moves no data and completes each request at once.
// Build it as libibverbs.so.1, and name its folder in LD_LIBRARY_PATH.
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr

// The tests' mock library renames the functions that it replaces. This one's name is a macro already.
#ifndef QUERY_PORT
#define QUERY_PORT ibv_query_port
#endif

struct entry {
    uint64_t wr_id;
    uint32_t opcode, qp_num;
};

// The counters wrap at the ring's size.
struct cq {
    struct ibv_cq_ex ex;
    uint16_t head, tail;
    struct entry *current;
    struct entry ring[1 << 16];
};

struct qp {
    struct ibv_qp_ex ex;
    struct ibv_qp_attr attr;
};

static struct ibv_device device = {.node_type = IBV_NODE_CA, .name = "null0"};
static uint32_t last_number;

static void complete(struct ibv_cq *on, struct ibv_qp *qp, uint64_t wr_id, uint32_t opcode) {
    struct cq *cq = (struct cq *)on;
    cq->ring[cq->tail++] = (struct entry){wr_id, opcode, qp->qp_num};
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    for (; wr; wr = wr->next)
        if (wr->send_flags & IBV_SEND_SIGNALED)
            complete(qp->send_cq, qp, wr->wr_id, IBV_WC_SEND);
    return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    for (; wr; wr = wr->next)
        complete(qp->recv_cq, qp, wr->wr_id, IBV_WC_RECV);
    return 0;
}

static int poll_cq(struct ibv_cq *on, int room, struct ibv_wc *wc) {
    struct cq *cq = (struct cq *)on;
    int count = 0;
    for (; count < room && cq->head != cq->tail; count++, wc++) {
        struct entry entry = cq->ring[cq->head++];
        wc->wr_id = entry.wr_id;
        wc->status = IBV_WC_SUCCESS;
        wc->opcode = entry.opcode;
        wc->qp_num = entry.qp_num;
        wc->byte_len = wc->wc_flags = 0;
    }
    return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only) { return 0; }

// The same, through ibv_wr_* and ibv_start_poll.

static void wr_start(struct ibv_qp_ex *qp) {}
static int wr_complete(struct ibv_qp_ex *qp) { return 0; }
static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t address, uint32_t length) {}
static void wr_set_inline_data(struct ibv_qp_ex *qp, void *address, size_t length) {}

static void wr_send(struct ibv_qp_ex *qp) {
    if (qp->wr_flags & IBV_SEND_SIGNALED)
        complete(qp->qp_base.send_cq, &qp->qp_base, qp->wr_id, IBV_WC_SEND);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t address) { wr_send(qp); }

static int next_poll(struct ibv_cq_ex *on) {
    struct cq *cq = (struct cq *)on;
    if (cq->head == cq->tail)
        return ENOENT;
    cq->current = &cq->ring[cq->head++];
    on->wr_id = cq->current->wr_id;
    on->status = IBV_WC_SUCCESS;
    return 0;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr) { return next_poll(cq); }
static void end_poll(struct ibv_cq_ex *cq) {}
static uint32_t read_byte_len(struct ibv_cq_ex *cq) { return 0; }

// The control path.

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context,
                                      struct ibv_cq_init_attr_ex *init) {
    struct cq *cq = calloc(1, sizeof *cq);
    cq->ex = (struct ibv_cq_ex){
        .context = context, .channel = init->channel, .cq_context = init->cq_context,
        .cqe = init->cqe, .start_poll = start_poll, .next_poll = next_poll, .end_poll = end_poll,
        .read_byte_len = read_byte_len,
    };
    return &cq->ex;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int vector) {
    struct ibv_cq_init_attr_ex init = {.cqe = cqe, .cq_context = cq_context, .channel = channel};
    return ibv_cq_ex_to_cq(create_cq_ex(context, &init));
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
    struct qp *qp = calloc(1, sizeof *qp);
    qp->ex = (struct ibv_qp_ex){
        .qp_base = {.context = pd->context, .pd = pd, .send_cq = init->send_cq,
                    .recv_cq = init->recv_cq, .qp_num = ++last_number, .qp_type = init->qp_type},
        .wr_start = wr_start, .wr_complete = wr_complete, .wr_send = wr_send,
        .wr_rdma_write = wr_rdma_write, .wr_set_sge = wr_set_sge,
        .wr_set_inline_data = wr_set_inline_data,
    };
    return &qp->ex.qp_base;
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *init) {
    return ibv_create_qp(init->pd, (struct ibv_qp_init_attr *)init);
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp) { return (struct ibv_qp_ex *)qp; }

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    if (mask & IBV_QP_STATE)
        ((struct qp *)qp)->attr.qp_state = qp->state = attr->qp_state;
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init) {
    *attr = ((struct qp *)qp)->attr;
    return 0;
}

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device *list[] = {&device, NULL};
    if (count)
        *count = 1;
    return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *opened) {
    struct verbs_context *context = calloc(1, sizeof *context);
    *context = (struct verbs_context){
        .sz = sizeof *context, .create_cq_ex = create_cq_ex, .create_qp_ex = create_qp_ex,
        .context = {
            .device = opened, .async_fd = eventfd(0, 0), .num_comp_vectors = 1,
            .abi_compat = __VERBS_ABI_IS_EXTENDED,
            .ops = {.post_send = post_send, .post_recv = post_recv, .poll_cq = poll_cq,
                    .req_notify_cq = req_notify_cq},
        },
    };
    return &context->context;
}

int ibv_close_device(struct ibv_context *context) {
    close(context->async_fd);
    free(verbs_get_ctx(context));
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    *attr = (struct ibv_device_attr){
        .max_qp = 1024, .max_qp_wr = 4096, .max_sge = 8, .max_cq = 1024, .max_cqe = 65535,
        .max_mr = 1024, .max_pd = 1024, .max_ah = 1024, .max_qp_rd_atom = 16,
        .max_qp_init_rd_atom = 16, .atomic_cap = IBV_ATOMIC_HCA, .phys_port_cnt = 1,
    };
    return 0;
}

int QUERY_PORT(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *old) {
    struct ibv_port_attr attr = {
        .state = IBV_PORT_ACTIVE, .max_mtu = IBV_MTU_4096, .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = 1, .max_msg_sz = 1 << 30, .link_layer = IBV_LINK_LAYER_ETHERNET,
    };
    memcpy(old, &attr, offsetof(struct ibv_port_attr, port_cap_flags2));
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t room, uint32_t flags, size_t size) {
    *entries = (struct ibv_gid_entry){
        .gid.raw = {[10] = 0xff, 0xff, 192, 0, 2, 1}, .port_num = 1,
        .gid_type = IBV_GID_TYPE_ROCE_V2,
    };
    return 1;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = calloc(1, sizeof *pd);
    pd->context = context;
    return pd;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access) {
    struct ibv_mr *mr = malloc(sizeof *mr);
    uint32_t key = ++last_number << 8;
    *mr = (struct ibv_mr){pd->context, pd, address, length, .lkey = key, .rkey = key + 1};
    return mr;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access) {
    return ibv_reg_mr(pd, address, length, access);
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr) {
    struct ibv_ah *ah = malloc(sizeof *ah);
    *ah = (struct ibv_ah){pd->context, pd};
    return ah;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct ibv_comp_channel *channel = malloc(sizeof *channel);
    *channel = (struct ibv_comp_channel){context, eventfd(0, 0)};
    return channel;
}

static int release(void *object) {
    free(object);
    return 0;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    close(channel->fd);
    return release(channel);
}

int ibv_dealloc_pd(struct ibv_pd *pd) { return release(pd); }
int ibv_dereg_mr(struct ibv_mr *mr) { return release(mr); }
int ibv_destroy_ah(struct ibv_ah *ah) { return release(ah); }
int ibv_destroy_cq(struct ibv_cq *cq) { return release(cq); }
int ibv_destroy_qp(struct ibv_qp *qp) { return release(qp); }
void ibv_free_device_list(struct ibv_device **list) {}
const char *ibv_get_device_name(struct ibv_device *named) { return named->name; }

// What the device lacks, and events, which never come.

static int fail(int error) {
    errno = error;
    return -1;
}

int ibv_get_async_event(struct ibv_context *c, struct ibv_async_event *e) { return fail(EAGAIN); }
int ibv_get_cq_event(struct ibv_comp_channel *c, struct ibv_cq **cq, void **tag) { return fail(EAGAIN); }
void ibv_ack_async_event(struct ibv_async_event *event) {}
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}
int ibv_resize_cq(struct ibv_cq *cq, int cqe) { return EOPNOTSUPP; }
int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask) { return EOPNOTSUPP; }
int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr) { return EOPNOTSUPP; }
int ibv_destroy_srq(struct ibv_srq *srq) { return EOPNOTSUPP; }

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init) {
    errno = EOPNOTSUPP;
    return NULL;
}
