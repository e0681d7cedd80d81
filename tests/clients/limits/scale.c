/* Large numbers of objects, and the most that the device says it takes. */
#include "harness.h"

#include <stdio.h>

enum { QPS = 65000, REGIONS = 100000, SAMPLES = 101 };

static int64_t resident_bytes(void)
{
	FILE *file = MADE(fopen("/proc/self/statm", "r"));
	long pages;

	EQUAL(fscanf(file, "%*d %ld", &pages), 1);
	fclose(file);
	return pages * sysconf(_SC_PAGESIZE);
}

/* Both ends do the same. Each tells its QPs' numbers in batches that fit the socket. */
static void one_end(int socket)
{
	static struct ibv_qp *qps[QPS];
	static struct ibv_mr *regions[REGIONS];
	static uint64_t words[REGIONS];
	int64_t before, each[2];

	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 1024, 1024 }));
	config.depth = 128;
	open_requester(socket);
	B = A;
	before = resident_bytes();
	for (int count = 0; count < QPS;) {
		for (int at = count; at < count + 100; at++)
			tell(socket, (qps[at] = sibling(&B).qp)->qp_num);
		do {
			A.qp = qps[count];
			A.peer.qp_num = hear(socket);
			advance(&A, IBV_QPS_RTS);
		} while (++count % 100);
		if (count == QPS / 10 || count == QPS)
			each[count == QPS] = (resident_bytes() - before) / count;
	}
	if (each[1] > 16384 || each[1] > each[0] * 3 / 2)
		fail("expected little for each QP, got %" PRId64 " and %" PRId64, each[0], each[1]);
	for (int at = 0; at < REGIONS; at++)
		regions[at] = reg(&words[at], 8, LOCAL | REMOTE);
	for (int sample = 0; sample < SAMPLES; sample++) {
		int region = sample * (REGIONS - 1) / (SAMPLES - 1);

		A.qp = B.qp = qps[sample * (QPS - 1) / (SAMPLES - 1)];
		*word(A.buf) = region + 1;
		receive_into(sample, NULL, 0);
		tell(socket, (uintptr_t)&words[region]);
		tell(socket, regions[region]->rkey);
		A.peer.buffer = hear(socket);
		A.peer.rkey = hear(socket);
		run(request(IBV_WR_RDMA_WRITE_WITH_IMM, sample, SGE(A.mr, 0, 8)));
		EQUAL(received(sample).qp_num, B.qp->qp_num);
		EQUAL(words[region], region + 1);
	}
	meet(socket);
	for (int at = 0; at < QPS; at++)
		OK(ibv_destroy_qp(qps[at]));
	for (int at = 0; at < REGIONS; at++)
		OK(ibv_dereg_mr(regions[at]));
}

CASE(many_qps_and_regions_in_two_processes)
{
	struct process peer = spawn(one_end);

	one_end(peer.socket);
	expect_exit(peer);
}

CASE(registering_a_gib_touches_no_page)
{
	enum { GIB = 1024 * MIB };
	static unsigned char present[GIB / PAGE];
	void *memory = MADE(mmap(NULL, GIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));

	open_device();
	reg(memory, GIB, LOCAL | REMOTE);
	OK(mincore(memory, GIB, present));
	EQUAL(memchr(present, 1, sizeof(present)) == NULL, true);
}

static void *make_pd(void) { return ibv_alloc_pd(context); }
static void *make_cq(void) { return ibv_create_cq(context, 1, NULL, NULL, 0); }
static void *make_window(void) { return ibv_alloc_mw(pd, IBV_MW_TYPE_1); }

static void *make_srq(void)
{
	return ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1 } });
}

static void *make_ah(void)
{
	return ibv_create_ah(pd, &(struct ibv_ah_attr){
		.is_global = 1, .port_num = PORT, .grh = { gid.gid, .sgid_index = gid.gid_index } });
}

static void *make_qp(void)
{
	return ibv_create_qp(pd, &(struct ibv_qp_init_attr){
		.qp_type = IBV_QPT_RC, .send_cq = A.send_cq, .recv_cq = A.send_cq, .cap = { 1, 1, 1, 1 } });
}

static void *make_exactly(int count, void *(*make)(void))
{
	void *last = NULL;

	for (int at = 0; at < count; at++)
		last = MADE(make());
	refused("one more", !make());
	EQUAL(errno, ENOMEM);
	return last;
}

CASE(the_most_of_each_object_can_be_made)
{
	open_device();
	make_exactly(device.max_pd - 1, make_pd);
	make_exactly(device.max_mw, make_window);
	make_exactly(device.max_ah, make_ah);
	make_exactly(device.max_srq, make_srq);
	A.send_cq = make_exactly(device.max_cq, make_cq);
	make_exactly(device.max_qp, make_qp);
}
