/* Reaches libibverbs as NCCL does, by dlopen and dlvsym, or with an argument by dlsym. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (puts("failed: " #condition), exit(1)))
#define CALL(name, version, ...) ((__typeof__(name) *)load(#name, "IBVERBS_" version))(__VA_ARGS__)

static void *library;
static int versioned;

static void *load(const char *name, const char *version)
{
	dlerror();
	void *found = versioned ? dlvsym(library, name, version) : dlsym(library, name);

	REQUIRE(found && !dlerror());
	return found;
}

static int is_in(void *address, const char *file)
{
	Dl_info info;

	return dladdr(address, &info) && strstr(info.dli_fname, file);
}

static void check_other_lookups(void)
{
	REQUIRE(!dlsym(library, "ibv_no_such_verb") && dlerror());
	REQUIRE(!dlvsym(library, "ibv_alloc_pd", "IBVERBS_9.9") && dlerror());
	REQUIRE(!dlsym(dlopen("libm.so.6", RTLD_NOW), "ibv_alloc_pd"));
	REQUIRE(is_in(load("ibv_event_type_str", "IBVERBS_1.1"), "libibverbs"));
	/* The preloaded library is next after this program. Had it been the one to ask, libc would be. */
	REQUIRE(dlsym(RTLD_NEXT, "open") == dlsym(RTLD_DEFAULT, "open"));
	REQUIRE(!is_in(dlsym(RTLD_NEXT, "open"), "/libc.so"));
	REQUIRE(dlsym(RTLD_NEXT, "ibv_alloc_pd") == load("ibv_alloc_pd", "IBVERBS_1.1"));
}

static void connect_to_itself(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {
		.port_num = 1,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = 3, .hop_limit = 1 } },
	};
	int masks[] = {
		IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
			IBV_QP_MIN_RNR_TIMER,
		IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
	};

	REQUIRE(!CALL(ibv_query_gid, "1.1", qp->context, 1, 3, &attr.ah_attr.grh.dgid));
	for (int i = 0; i < 3; i++) {
		attr.qp_state = IBV_QPS_INIT + i;
		REQUIRE(!CALL(ibv_modify_qp, "1.1", qp, &attr, IBV_QP_STATE | masks[i]));
	}
}

int main(int argc, char **argv)
{
	static char memory[12] = "hello";
	struct ibv_send_wr *bad;
	struct ibv_wc wc;
	int count;

	versioned = argc == 1;
	REQUIRE(library = dlopen("libibverbs.so.1", RTLD_NOW));
	check_other_lookups();

	REQUIRE(!CALL(ibv_fork_init, "1.1"));
	struct ibv_device **devices = CALL(ibv_get_device_list, "1.1", &count);
	REQUIRE(devices && count == 1);
	struct ibv_context *context = CALL(ibv_open_device, "1.1", devices[0]);
	REQUIRE(context);
	printf("clock: %s\n", ibv_query_rt_values_ex(context, &(struct ibv_values_ex){ 1 }) ? "no" : "yes");
	struct ibv_pd *pd = CALL(ibv_alloc_pd, "1.1", context);
	struct ibv_comp_channel *channel = CALL(ibv_create_comp_channel, "1.0", context);
	struct ibv_cq *cq = CALL(ibv_create_cq, "1.1", context, 4, NULL, channel, 0);
	REQUIRE(pd && channel && cq);
	struct ibv_mr *mr = CALL(ibv_reg_mr_iova2, "1.8", pd, memory, sizeof(memory), (uintptr_t)memory,
				 IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_RELAXED_ORDERING);
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
	struct ibv_qp *qp = CALL(ibv_create_qp, "1.1", pd, &init);
	REQUIRE(mr && qp);
	REQUIRE(CALL(ibv_query_ece, "1.10", qp, &(struct ibv_ece){ 0 }) == EOPNOTSUPP);
	connect_to_itself(qp);

	struct ibv_send_wr wr = {
		.sg_list = &(struct ibv_sge){ (uintptr_t)memory, 6, mr->lkey },
		.num_sge = 1,
		.opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { (uintptr_t)memory + 6, mr->rkey },
	};
	REQUIRE(!ibv_post_send(qp, &wr, &bad));
	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		usleep(100);
	REQUIRE(count == 1 && wc.status == IBV_WC_SUCCESS);
	puts(memory + 6);
	REQUIRE(!CALL(ibv_destroy_qp, "1.1", qp) && !CALL(ibv_close_device, "1.1", context));
	return 0;
}
