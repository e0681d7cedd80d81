// Devices that we cannot try, on top of the benchmark's libibverbs, which moves no data.
//
//   ib0      InfiniBand. Port 1 is down, and port 2 has LID 0x22 and an MTU of 2048
//   vf0      InfiniBand, and every address needs a GRH
//   sparse0  RoCE, with gaps in its GID table
//   small0   RoCE, with 16 inline bytes, one scatter entry, and no atomics, windows or SRQs
//   iwarp0   iWARP
//   locked0  It cannot be opened
//
// A post refuses the request whose immediate is REFUSED, and a region of REFUSED bytes cannot be
// deregistered. What the calls are given is appended to the file calls.txt.
#include <infiniband/verbs.h>

#define ibv_create_ah null_create_ah
#define ibv_create_qp null_create_qp
#define ibv_dereg_mr null_dereg_mr
#define ibv_get_device_list null_get_device_list
#define ibv_modify_qp null_modify_qp
#define ibv_open_device null_open_device
#define ibv_query_device null_query_device
#define _ibv_query_gid_table null_query_gid_table
#define QUERY_PORT null_query_port
#include "../../../benches/verbs_cost/null_verbs.c"
#undef ibv_create_ah
#undef ibv_create_qp
#undef ibv_dereg_mr
#undef ibv_get_device_list
#undef ibv_modify_qp
#undef ibv_open_device
#undef ibv_query_device
#undef _ibv_query_gid_table

#include <arpa/inet.h>
#include <stdarg.h>
#include <stdio.h>

#define REFUSED 0xbad

enum { IB, VF, SPARSE, SMALL, IWARP, LOCKED, DEVICES };

static struct ibv_device devices[DEVICES] = {
    [IB] = {.name = "ib0"},
    [VF] = {.name = "vf0"},
    [SPARSE] = {.name = "sparse0"},
    [SMALL] = {.name = "small0"},
    [IWARP] = {.name = "iwarp0", .transport_type = IBV_TRANSPORT_IWARP},
    [LOCKED] = {.name = "locked0"},
};

static const struct {
    int device, port, index, type;
    const char *address;
} gids[] = {
    {IB, 1, 0, IBV_GID_TYPE_IB, "fe80::11"},
    {IB, 2, 0, IBV_GID_TYPE_IB, "fe80::22"},
    {VF, 1, 0, IBV_GID_TYPE_IB, "fe80::33"},
    {SPARSE, 1, 0, IBV_GID_TYPE_ROCE_V1, "fe80::1"},
    {SPARSE, 1, 1, IBV_GID_TYPE_ROCE_V2, "fe80::1"},
    {SPARSE, 1, 5, IBV_GID_TYPE_ROCE_V1, "::ffff:192.0.2.1"},
    {SPARSE, 1, 7, IBV_GID_TYPE_ROCE_V2, "2001:db8::1"},
    {SPARSE, 1, 9, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.1"},
    {SMALL, 1, 0, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.1"},
};

static int which(struct ibv_context *context) { return context->device - devices; }

static void record(const char *format, ...) {
    FILE *file = fopen("calls.txt", "a");
    va_list arguments;
    va_start(arguments, format);
    vfprintf(file, format, arguments);
    va_end(arguments);
    fputc('\n', file);
    fclose(file);
}

static void record_address(const char *call, struct ibv_ah_attr *to) {
    char gid[INET6_ADDRSTRLEN];
    inet_ntop(AF_INET6, to->grh.dgid.raw, gid, sizeof gid);
    if (to->is_global)
        record("%s port %d lid %#x gid %s from %d", call, to->port_num, to->dlid, gid,
               to->grh.sgid_index);
    else
        record("%s port %d lid %#x", call, to->port_num, to->dlid);
}

static int refusing_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    for (; wr; wr = wr->next) {
        struct ibv_send_wr alone = *wr;
        if (wr->opcode == IBV_WR_SEND_WITH_IMM && ntohl(wr->imm_data) == REFUSED) {
            *bad = wr;
            return EINVAL;
        }
        alone.next = NULL;
        post_send(qp, &alone, bad);
    }
    return 0;
}

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device *list[DEVICES + 1];
    for (*count = 0; *count < DEVICES; ++*count)
        list[*count] = &devices[*count];
    return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *opened) {
    if (opened == &devices[LOCKED]) {
        errno = EACCES;
        return NULL;
    }
    struct ibv_context *context = null_open_device(opened);
    context->ops.post_send = refusing_post_send;
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    null_query_device(context, attr);
    if (which(context) == IB)
        attr->phys_port_cnt = 2;
    if (which(context) == SMALL) {
        attr->atomic_cap = IBV_ATOMIC_NONE;
        attr->max_sge = 1;
    }
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *old) {
    struct ibv_port_attr *attr = (struct ibv_port_attr *)old;
    null_query_port(context, port, old);
    attr->gid_tbl_len = 16;
    if (which(context) == IB || which(context) == VF) {
        attr->link_layer = IBV_LINK_LAYER_INFINIBAND;
        attr->lid = 0x11 * port;
        attr->active_mtu = IBV_MTU_2048;
    }
    if (which(context) == IB && port == 1)
        attr->state = IBV_PORT_DOWN;
    if (which(context) == VF)
        attr->flags = IBV_QPF_GRH_REQUIRED;
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t room, uint32_t flags, size_t size) {
    size_t count = 0;
    for (size_t at = 0; at < sizeof gids / sizeof *gids; at++) {
        if (gids[at].device != which(context))
            continue;
        if (count == room)
            return -EINVAL;
        entries[count] = (struct ibv_gid_entry){
            .gid_index = gids[at].index, .port_num = gids[at].port, .gid_type = gids[at].type,
        };
        inet_pton(AF_INET6, gids[at].address, entries[count++].gid.raw);
    }
    return count;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
    struct ibv_qp_cap *cap = &init->cap;
    if (which(pd->context) == SMALL &&
        (cap->max_inline_data > 16 || cap->max_send_sge > 1 || cap->max_recv_sge > 1)) {
        errno = EINVAL;
        return NULL;
    }
    return null_create_qp(pd, init);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    if (mask & IBV_QP_ACCESS_FLAGS && attr->qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC &&
        which(qp->context) == SMALL)
        return EINVAL;
    if (mask & IBV_QP_PORT)
        record("init port %d", attr->port_num);
    if (mask & IBV_QP_AV)
        record_address("connect", &attr->ah_attr);
    if (mask & IBV_QP_PATH_MTU) {
        record("mtu %d", 128 << attr->path_mtu);
        ((struct qp *)qp)->attr.path_mtu = attr->path_mtu;
    }
    return null_modify_qp(qp, attr, mask);
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr) {
    record_address("address", attr);
    return null_create_ah(pd, attr);
}

int ibv_dereg_mr(struct ibv_mr *mr) { return mr->length == REFUSED ? EIO : null_dereg_mr(mr); }
