/* What Linux's verbs layer and libibverbs refuse, with the errno that they give. */
#include "harness.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

/* The errno of a call that makes an object, or 0 if it made one. */
#define ERRNO_OF(call) (errno = 0, (call) ? 0 : errno)

static int try_register(void *memory, size_t length, uint64_t iova, unsigned access)
{
	return ERRNO_OF(ibv_reg_mr_iova2(pd, memory, length, iova, access));
}

CASE(register_no_bytes)
{
	open_device();
	uint8_t *page = blank_pages(PAGE);

	EQUAL(try_register(NULL, 0, 0, LOCAL), EINVAL);
	EQUAL(try_register(page, 0, 0, LOCAL), EINVAL);
	/* Within a page, Linux pins that page before its driver sees the length. */
	EQUAL(try_register((void *)1, 0, 1, LOCAL), EFAULT);
	if (is_broadcom())
		EQUAL(try_register(page + 1, 0, 1, LOCAL), EINVAL);
}

CASE(register_impossible_ranges)
{
	open_device();
	uint8_t *page = blank_pages(PAGE);

	EQUAL(try_register(page, SIZE_MAX, 0, LOCAL), EINVAL);
	EQUAL(try_register(page, -(uintptr_t)page - 1, 0, LOCAL), EINVAL);
	EQUAL(try_register(page, 1ull << 45, 0, LOCAL), EINVAL);
	EQUAL(try_register(page + 8, 64, 0x1000, LOCAL), EINVAL);
	EQUAL(try_register(NULL, PAGE, 0, LOCAL), EFAULT);
	if (!is_broadcom())
		return;
	size_t length = device.max_mr_size + 1;
	void *vast = mmap(NULL, length, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	EQUAL(try_register(MADE(vast), length, 0, 0), ENOMEM);
}

CASE(register_checks_flags_before_memory)
{
	open_device();
	EQUAL(try_register(NULL, PAGE, 0, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	EQUAL(try_register(NULL, PAGE, 0, 1 << 15), EINVAL);
	EQUAL(try_register(NULL, PAGE, 0, IBV_ACCESS_ON_DEMAND | IBV_ACCESS_REMOTE_WRITE), EINVAL);
	if (is_broadcom())
		EQUAL(try_register(NULL, PAGE, 0, IBV_ACCESS_ON_DEMAND), EOPNOTSUPP);
}

static uint8_t *map_file(int fd, size_t length, int sharing)
{
	return MADE(mmap(NULL, length, PROT_READ | PROT_WRITE, sharing, fd, 0));
}

CASE(register_past_the_end_of_a_file)
{
	int fd = memfd_create("semantics", 0);

	open_device();
	OK(ftruncate(fd, PAGE + 1));
	for (int sharing = MAP_SHARED; sharing <= MAP_PRIVATE; sharing++) {
		uint8_t *file = map_file(fd, 4 * PAGE, sharing);

		OK(try_register(file, 2 * PAGE, 0, LOCAL));
		EQUAL(try_register(file, 2 * PAGE + 1, 0, LOCAL), EFAULT);
		EQUAL(try_register(file, 3 * PAGE, 0, 0), EFAULT);
		/* The missing page is now in the middle of the range. */
		MADE(mmap(file + 3 * PAGE, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
		EQUAL(try_register(file, 4 * PAGE, 0, 0), EFAULT);
	}
}

/* From Linux 6.5, a device may not write to pages that a file system writes back. */
CASE(register_a_file_for_writing)
{
	char paths[][32] = { "semantics-XXXXXX", "/dev/shm/semantics-XXXXXX" };

	open_device();
	for (size_t i = 0; i < COUNT(paths); i++) {
		int fd = mkstemp(paths[i]);
		struct statfs system;

		OK(fstatfs(fd, &system) || ftruncate(fd, PAGE));
		uint8_t *shared = map_file(fd, PAGE, MAP_SHARED), *copy = map_file(fd, PAGE, MAP_PRIVATE);
		int errors[] = { try_register(shared, PAGE, 0, LOCAL), try_register(copy, PAGE, 0, LOCAL),
				 try_register(shared, PAGE, 0, IBV_ACCESS_REMOTE_READ) };

		OK(unlink(paths[i]));
		EQUAL(errors[0], system.f_type == TMPFS_MAGIC ? 0 : EFAULT);
		OK(errors[1] || errors[2]);
	}
}

static struct ibv_ah_attr path_to(union ibv_gid to, int source_index)
{
	return (struct ibv_ah_attr){ .is_global = 1, .port_num = PORT,
				     .grh = { .dgid = to, .sgid_index = source_index, .hop_limit = 1 } };
}

/* The call must fail while the object has another handle. The handle is then put back. */
#define NEEDS_HANDLE(object, call)                                                                 \
	do {                                                                                       \
		(object)->handle ^= 0xdead0000;                                                    \
		equal(#call, (call), ENOENT);                                                      \
		(object)->handle ^= 0xdead0000;                                                    \
	} while (0)

CASE(damaged_handle_destroys_nothing)
{
	srq_pair();
	struct ibv_ah_attr path = path_to(gid.gid, gid.gid_index);
	struct ibv_ah *ah = MADE(ibv_create_ah(pd, &path));

	NEEDS_HANDLE(ah, ibv_destroy_ah(ah));
	NEEDS_HANDLE(B.qp, ibv_destroy_qp(B.qp));
	NEEDS_HANDLE(B.mr, ibv_dereg_mr(B.mr));
	NEEDS_HANDLE(B.recv_cq, ibv_destroy_cq(B.recv_cq));
	NEEDS_HANDLE(config.srq, ibv_destroy_srq(config.srq));
	NEEDS_HANDLE(pd, ibv_dealloc_pd(pd));
	exchange(1, 0);
	OK(ibv_destroy_ah(ah) || ibv_destroy_qp(B.qp) || ibv_dereg_mr(B.mr));
	OK(ibv_destroy_cq(B.recv_cq) || ibv_destroy_srq(config.srq));
}

CASE(damaged_handle_names_nothing)
{
	srq_pair();
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .send_cq = A.send_cq, .recv_cq = A.recv_cq,
					 .srq = config.srq, .cap = { 1, 1, 1, 1, 0 } };
	struct ibv_srq_attr srq = { .srq_limit = 1 };
	struct ibv_qp_attr qp;

	NEEDS_HANDLE(pd, try_register(A.buf, PAGE, 0, LOCAL));
	NEEDS_HANDLE(pd, ERRNO_OF(ibv_create_qp(pd, &init)));
	NEEDS_HANDLE(A.recv_cq, ERRNO_OF(ibv_create_qp(pd, &init)));
	NEEDS_HANDLE(config.srq, ERRNO_OF(ibv_create_qp(pd, &init)));
	NEEDS_HANDLE(config.srq, ibv_modify_srq(config.srq, &srq, IBV_SRQ_LIMIT));
	NEEDS_HANDLE(config.srq, ibv_query_srq(config.srq, &srq));
	NEEDS_HANDLE(A.qp, modify(&A, IBV_QPS_ERR, IBV_QP_STATE));
	NEEDS_HANDLE(A.qp, ibv_query_qp(A.qp, &qp, IBV_QP_STATE, &init));
	exchange(1, 0);
}

/* Gives the path to a new address handle and to A's move to RTR, which must agree. */
static int try_path(struct ibv_ah_attr path)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024,
				    .dest_qp_num = B.qp->qp_num, .ah_attr = path };
	int error = ERRNO_OF(ibv_create_ah(pd, &path));

	advance(&A, IBV_QPS_INIT);
	EQUAL(ibv_modify_qp(A.qp, &attr, RTR_MASK), error);
	expect_state(&A, error ? IBV_QPS_INIT : IBV_QPS_RTR);
	return error;
}

static union ibv_gid parse_gid(const char *text)
{
	union ibv_gid parsed;

	EQUAL(inet_pton(AF_INET6, text, &parsed), 1);
	return parsed;
}

CASE(source_gid_must_exist)
{
	create_pair();
	EQUAL(try_path(path_to(gid.gid, MIN(port.gid_tbl_len, 256) - 1)), ENODATA);
	if (port.gid_tbl_len < 256)
		EQUAL(try_path(path_to(gid.gid, port.gid_tbl_len)), EINVAL);
}

/* The addresses are reserved for documentation. The host must have no route to them. */
CASE(destination_must_be_reachable)
{
	create_pair();
	EQUAL(try_path(path_to(parse_gid("::ffff:198.51.100.9"), gid.gid_index)), ETIMEDOUT);
	EQUAL(try_path(path_to(parse_gid("2001:db8::9"), gid.gid_index)), EINVAL);
	/* GID 0 is link-local, so an IPv6 one. */
	EQUAL(try_path(path_to(parse_gid("2001:db8::9"), 0)), ENETUNREACH);
	EQUAL(try_path(path_to(gid.gid, 0)), EINVAL);
}

CASE(route_gives_the_hop_limit)
{
	create_pair();
	struct ibv_ah_attr path = path_to(gid.gid, gid.gid_index);

	path.sl = 0xa5; /* Linux does not check it. */
	OK(try_path(path));
	EQUAL(query(&A, IBV_QP_AV).ah_attr.grh.hop_limit, 64);
}

CASE(no_alternate_path_and_no_resizing)
{
	rc_pair();
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTS, .cap = A.cap, .alt_port_num = PORT,
				    .alt_ah_attr = path_to(gid.gid, gid.gid_index) };

	EQUAL(ibv_modify_qp(A.qp, &attr, IBV_QP_STATE | IBV_QP_ALT_PATH), EINVAL);
	EQUAL(ibv_modify_qp(A.qp, &attr, IBV_QP_STATE | IBV_QP_CAP), EINVAL);
	EQUAL(ibv_modify_qp(A.qp, &attr, IBV_QP_STATE | 1 << 27), EOPNOTSUPP);
	exchange(1, 0);
}

CASE(psn_is_cut_to_24_bits)
{
	config.psn = 0x7f123456;
	rc_pair();
	EQUAL(query(&A, IBV_QP_SQ_PSN).sq_psn, 0x123456);
	EQUAL(query(&B, IBV_QP_RQ_PSN).rq_psn, 0x123456);
	exchange(1, 0);
}

CASE(cq_arguments_that_are_refused)
{
	open_device();
	struct ibv_context *other = MADE(ibv_open_device(context->device));
	struct ibv_comp_channel *foreign = MADE(ibv_create_comp_channel(other));

	EQUAL(ERRNO_OF(ibv_create_cq(context, 0, NULL, NULL, 0)), EINVAL);
	EQUAL(ERRNO_OF(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors)), EINVAL);
	OK(ERRNO_OF(ibv_create_cq(context, 1, NULL, NULL, context->num_comp_vectors - 1)));
	EQUAL(ERRNO_OF(ibv_create_cq(context, 1, NULL, foreign, 0)), EBADF);
}

CASE(srq_keeps_its_first_limit)
{
	struct ibv_srq_init_attr init = { .attr = { .max_wr = 16, .max_sge = 1, .srq_limit = 5 } };
	struct ibv_srq_attr attr;

	open_device();
	OK(ibv_query_srq(MADE(ibv_create_srq(pd, &init)), &attr));
	EQUAL(attr.srq_limit, 5);
	init.attr.srq_limit = UINT32_MAX;
	MADE(ibv_create_srq(pd, &init));
}

CASE(srq_arguments_that_are_refused)
{
	srq_pair();
	struct ibv_srq_attr sizes[] = { { 0, 1 }, { device.max_srq_wr + 1, 1 }, { 1, device.max_srq_sge + 1 } };
	struct ibv_srq_attr attr = { .max_wr = 64, .srq_limit = device.max_srq_wr + 2 };

	for (size_t i = 0; i < COUNT(sizes); i++)
		EQUAL(ERRNO_OF(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = sizes[i] })), EINVAL);
	EQUAL(ibv_modify_srq(config.srq, &attr, IBV_SRQ_LIMIT), EINVAL);
	if (!is_broadcom())
		return;
	attr.srq_limit = 1;
	for (int mask = 0; mask < 8; mask++)
		EQUAL(ibv_modify_srq(config.srq, &attr, mask), mask == IBV_SRQ_LIMIT ? 0 : EINVAL);
	/* The manual says that a QP on an SRQ ignores max_recv_wr, but Broadcom's driver checks it. */
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .send_cq = A.send_cq, .recv_cq = A.recv_cq,
					 .srq = config.srq, .cap = { 1, device.max_qp_wr + 1, 1, 1, 0 } };

	refused("too many receives on an SRQ", !ibv_create_qp(pd, &init));
}

CASE(window_binds_that_are_refused)
{
	rc_pair();
	struct ibv_mr *mr = reg(A.buf, PAGE, LOCAL | IBV_ACCESS_MW_BIND);
	struct ibv_mw *one = ibv_alloc_mw(pd, IBV_MW_TYPE_1), *two = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
	struct ibv_mw_bind bind = { .bind_info = { mr, (uintptr_t)A.buf, 64, IBV_ACCESS_ZERO_BASED } };

	skip_unless(one && two);
	EQUAL(ERRNO_OF(ibv_alloc_mw(pd, 3)), EINVAL);
	NEEDS_HANDLE(one, ibv_dealloc_mw(one));
	EQUAL(ibv_bind_mw(A.qp, one, &bind), EINVAL);
	struct ibv_send_wr empty = { .wr_id = 1, .opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED,
				     .bind_mw = { two, ibv_inc_rkey(two->rkey), { mr, (uintptr_t)A.buf } } };

	run_failing(empty, IBV_WC_MW_BIND_ERR);
	OK(ibv_dealloc_mw(one) || ibv_dealloc_mw(two));
}

/* The values are those of bnxt_re_query_device() and bnxt_re_query_port(). */
CASE(broadcom_attributes)
{
	unsigned flags = IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SYS_IMAGE_GUID |
			 IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_MEM_WINDOW |
			 IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS;

	open_device();
	skip_unless(is_broadcom());
	EQUAL(device.device_cap_flags & flags, flags);
	EQUAL(device.max_mr_size, 1ull << 39);
	EQUAL(device.page_size_cap, 0x7ffff000);
	EQUAL(device.local_ca_ack_delay, 16);
	EQUAL(device.max_res_rd_atom, 0);
	EQUAL(port.max_msg_sz, 1 << 30);
	EQUAL(port.max_vl_num, 4);
	EQUAL(port.flags, 0);
}
