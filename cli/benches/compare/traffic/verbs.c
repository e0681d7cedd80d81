/* The traffic on libibverbs. Each call posts one request. */
#include "traffic.h"
#include <infiniband/verbs.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

enum { SENDS = 128, RECEIVES = 256, INLINE = 64, HEADER = 40, QKEY = 7, BATCH = 16 };
/* Bytes that a QP keeps in flight, unless two messages are more. */
enum { WINDOW = 4 << 20 };

struct line {
    struct ibv_qp *qp;
    uint32_t peer, posted, completed;
};

struct station {
    int rank, count, turn;
    struct ibv_comp_channel *channel;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_ah *ah;
    struct ibv_mr *mr;
    /* The region has two halves, for what leaves and for what comes. */
    long half, out_at, in_at;
    uint32_t window, signal_every;
    uint64_t completed, received, counted;
    struct line lines[MOST_QPS];
};

static struct ibv_ah_attr path = {.is_global = 1, .port_num = 1, .grh.hop_limit = 1};

static struct ibv_pd *open_domain(void) {
    struct ibv_device **devices = ibv_get_device_list(NULL);
    NEED(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    NEED(context && ibv_query_gid(context, 1, 0, &path.grh.dgid) == 0);
    return ibv_alloc_pd(context);
}

/* The next message's place in a half of the region. */
static long next_place(long *at, long size) {
    if (*at + size > settings.span) *at = 0;
    return (*at += size) - size + settings.offset;
}

static void cut(struct station *station, long start, long size, struct ibv_sge *pieces) {
    long each = size / settings.pieces, address = (long)station->mr->addr + start;
    /* Backwards, so that no two could be merged. */
    for (long at = settings.pieces - 1; at >= 0; at--, address += each, size -= each)
        pieces[at] = (struct ibv_sge){address, at ? each : size, station->mr->lkey};
}

static void post_receive(struct station *station, uint64_t line) {
    struct ibv_sge pieces[MOST_PIECES];
    long size = settings.size + HEADER * settings.ud;
    cut(station, station->half + next_place(&station->in_at, size), size, pieces);
    struct ibv_recv_wr request = {.wr_id = line, .sg_list = pieces, .num_sge = settings.pieces}, *bad;
    NEED(0 == (station->srq ? ibv_post_srq_recv(station->srq, &request, &bad)
                            : ibv_post_recv(station->lines[line].qp, &request, &bad)));
}

static int has_room(struct station *station, int line) {
    return station->lines[line].posted - station->lines[line].completed < station->window;
}

static void post_send(struct station *station, int index) {
    struct line *line = &station->lines[index];
    struct ibv_sge pieces[MOST_PIECES];
    long place = next_place(&station->out_at, settings.size);
    cut(station, place, settings.size, pieces);
    struct ibv_send_wr request, *bad;
    request.wr_id = index, request.next = NULL;
    request.sg_list = pieces, request.num_sge = settings.pieces;
    request.opcode = settings.write ? IBV_WR_RDMA_WRITE : settings.read ? IBV_WR_RDMA_READ : IBV_WR_SEND;
    request.send_flags = (++line->posted & (station->signal_every - 1) ? 0 : IBV_SEND_SIGNALED) |
                         (settings.size <= INLINE && !settings.read ? IBV_SEND_INLINE : 0);
    if (settings.ud) {
        request.wr.ud.ah = station->ah;
        request.wr.ud.remote_qpn = line->peer, request.wr.ud.remote_qkey = QKEY;
    } else {
        request.wr.rdma.remote_addr = cards[!station->rank].address + place;
        request.wr.rdma.rkey = cards[!station->rank].key;
    }
    NEED(ibv_post_send(line->qp, &request, &bad) == 0);
}

/* Takes some completions, and sleeps for them if the settings say so. */
static void collect(struct station *station) {
    struct ibv_wc done[BATCH];
    int count = ibv_poll_cq(station->cq, BATCH, done);
    if (count == 0 && settings.events) {
        NEED(ibv_req_notify_cq(station->cq, 0) == 0);
        while ((count = ibv_poll_cq(station->cq, BATCH, done)) == 0) {
            struct ibv_cq *cq;
            void *unused;
            NEED(ibv_get_cq_event(station->channel, &cq, &unused) == 0);
            ibv_ack_cq_events(cq, 1);
            if ((count = ibv_poll_cq(cq, BATCH, done))) break;
            NEED(ibv_req_notify_cq(cq, 0) == 0);
        }
    }
    NEED(count >= 0);
    for (struct ibv_wc *one = done; one < done + count; one++) {
        NEED(one->status == IBV_WC_SUCCESS);
        if (one->opcode & IBV_WC_RECV) {
            NEED(one->byte_len == settings.size + HEADER * settings.ud);
            post_receive(station, one->wr_id);
            station->received++;
        } else {
            station->lines[one->wr_id].completed += station->signal_every;
            station->completed += station->signal_every;
        }
    }
}

static struct station *open_station(struct ibv_pd *pd, int rank, int count) {
    struct station *station = calloc(1, sizeof *station);
    station->rank = rank, station->count = count, station->window = SENDS;
    while (station->window > 2 && station->window * settings.size > WINDOW) station->window /= 2;
    station->signal_every = station->window < 8 ? 1 : station->window / 4;
    long bytes = settings.span > settings.size ? settings.span : settings.size;
    station->half = (bytes + settings.offset + HEADER + 4095) & ~4095L;
    char *memory =
        mmap(NULL, 2 * station->half, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    NEED(memory != MAP_FAILED);
    int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    NEED(station->mr = ibv_reg_mr(pd, memset(memory, 1, 2 * station->half), 2 * station->half, rights));
    cards[rank].address = (uintptr_t)memory + station->half, cards[rank].key = station->mr->rkey;
    NEED(!settings.events || (station->channel = ibv_create_comp_channel(pd->context)));
    NEED(station->cq = ibv_create_cq(pd->context, count * (4 + RECEIVES), NULL, station->channel, 0));
    struct ibv_srq_init_attr pool = {.attr = {.max_wr = RECEIVES, .max_sge = settings.pieces}};
    NEED(!settings.srq || (station->srq = ibv_create_srq(pd, &pool)));
    NEED(station->ah = ibv_create_ah(pd, &path));
    for (int line = 0; line < count; line++) {
        struct ibv_qp_init_attr shape = {
            .send_cq = station->cq, .recv_cq = station->cq, .srq = station->srq,
            .cap = {SENDS, RECEIVES, settings.pieces, settings.pieces, INLINE},
            .qp_type = settings.ud ? IBV_QPT_UD : IBV_QPT_RC};
        NEED(station->lines[line].qp = ibv_create_qp(pd, &shape));
        cards[rank].qps[line] = station->lines[line].qp->qp_num;
    }
    return station;
}

static void connect_line(struct station *station, int line, uint32_t peer) {
    struct ibv_qp *qp = station->lines[line].qp;
    struct ibv_qp_attr to = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
        .path_mtu = IBV_MTU_4096, .dest_qp_num = peer, .ah_attr = path, .min_rnr_timer = 1,
        .max_dest_rd_atomic = 16, .max_rd_atomic = 16, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7};
    int init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | (settings.ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
    int receiving = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                    IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    int sending = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    NEED(ibv_modify_qp(qp, &to, IBV_QP_STATE | init) == 0);
    to.qp_state = IBV_QPS_RTR;
    NEED(ibv_modify_qp(qp, &to, IBV_QP_STATE | (settings.ud ? 0 : receiving)) == 0);
    to.qp_state = IBV_QPS_RTS;
    NEED(ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_SQ_PSN | (settings.ud ? 0 : sending)) == 0);
    station->lines[line].peer = peer;
    for (int posted = 0; posted < RECEIVES && (!station->srq || line == 0); posted++)
        post_receive(station, line);
}

/* Posts on the QPs in turn for as long as they have room, then collects. */
static uint64_t stream_step(void *state) {
    struct station *station = state;
    for (int posts = 0; posts < 2 * BATCH && (station->rank == 0 || settings.both); posts++) {
        if (!has_room(station, station->turn)) break;
        post_send(station, station->turn);
        station->turn = station->turn + 1 == station->count ? 0 : station->turn + 1;
    }
    collect(station);
    if (settings.ud && station->rank == 1) cards[1].received = station->received;
    /* A datagram completes whether or not it arrives. */
    uint64_t total = settings.ud ? cards[1].received : station->completed, before = station->counted;
    station->counted = total;
    return (total - before) * (1 + settings.both);
}

/* Messages from rank 0 to rank 1, or both ways. */
double stream(void) {
    int rank = start_ranks();
    struct station *station = open_station(open_domain(), rank, settings.qps);
    meet();
    for (int line = 0; line < settings.qps; line++) connect_line(station, line, cards[!rank].qps[line]);
    return race(rank, stream_step, station);
}

static void await(struct station *station, uint64_t messages) {
    for (station->counted += messages; station->received < station->counted;) collect(station);
}

static uint64_t exchange_round(void *state) {
    struct station *station = state;
    int ranks = settings.ranks, answers = ranks == 2 && station->rank == 1;
    if (answers) await(station, 1);
    for (int hop = 1; hop < ranks; hop++) {
        while (!has_room(station, (station->rank + hop) % ranks)) collect(station);
        post_send(station, (station->rank + hop) % ranks);
    }
    if (!answers) await(station, ranks - 1);
    return ranks * (ranks - 1);
}

/* Rounds in which each rank sends to each other, and hears from each. Two play ping-pong. */
double exchange(void) {
    int rank = start_ranks();
    struct station *station = open_station(open_domain(), rank, settings.ranks);
    meet();
    for (int peer = 0; peer < settings.ranks; peer++) connect_line(station, peer, cards[peer].qps[rank]);
    return race(rank, exchange_round, station);
}

static uint64_t pair_step(void *state) {
    struct station *station = state;
    uint64_t before = station->received;
    for (int posts = 0; posts < BATCH && has_room(station, 0); posts++) post_send(station, 0);
    collect(station);
    return station->received - before;
}

static double pair_rates[MOST_RANKS];

static void *run_pair(void *state) {
    struct station *station = state;
    pin(station->rank);
    pair_rates[station->rank] = rate_of(pair_step, station);
    return NULL;
}

/* Messages within one process, whose threads each have a connected pair and a CQ. */
double pairs(void) {
    struct ibv_pd *pd = open_domain();
    pthread_t threads[MOST_RANKS];
    double rate = 0;
    NEED(settings.threads <= MOST_RANKS);
    for (int thread = 0; thread < settings.threads; thread++) {
        struct station *station = open_station(pd, thread, 2);
        for (int line = 0; line < 2; line++) connect_line(station, line, cards[thread].qps[!line]);
        NEED(pthread_create(&threads[thread], NULL, run_pair, station) == 0);
    }
    for (int thread = 0; thread < settings.threads; thread++) {
        pthread_join(threads[thread], NULL);
        rate += pair_rates[thread];
    }
    return rate;
}
