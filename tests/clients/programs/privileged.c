/* Programs that Linux would refuse without a capability, under a `ulimit -l` of 64 KiB. */
#include "../../conformance/harness.h"

enum { LIMIT = 64 * 1024 };

CASE(stays_within_the_limit)
{
	uint8_t *memory = blank_pages(LIMIT);

	open_device();
	for (int i = 0; i < 3; i++)
		OK(ibv_dereg_mr(reg(memory, LIMIT, LOCAL)));
	OK(ibv_dealloc_pd(pd));
}

/* It is no longer than the limit, and lies in one page more. */
CASE(straddles_a_page)
{
	open_device();
	reg(blank_pages(LIMIT + PAGE) + 1, LIMIT, LOCAL);
}

CASE(registers_on_two_contexts)
{
	uint8_t *memory = blank_pages(LIMIT);

	open_device();
	reg(memory, LIMIT - PAGE, LOCAL);
	pd = MADE(ibv_alloc_pd(MADE(ibv_open_device(context->device))));
	reg(memory, 2 * PAGE, LOCAL);
}

CASE(makes_a_large_cq)
{
	open_device();
	MADE(ibv_create_cq(context, 4096, NULL, NULL, 0));
}

CASE(sets_a_controlled_qkey)
{
	ud_pair();
	OK(ibv_modify_qp(A.qp, &(struct ibv_qp_attr){ .qkey = 0x80010000 }, IBV_QP_QKEY));
}
