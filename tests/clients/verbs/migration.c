/* With no alternate path a QP is always migrated, and programs say so on their way to RTS. */
#include "harness.h"

enum { MIGRATION = IBV_QP_PATH_MIG_STATE };

static int migrate(enum ibv_mig_state state)
{
	return ibv_modify_qp(A.qp, &(struct ibv_qp_attr){ .path_mig_state = state }, MIGRATION);
}

CASE(rc_takes_it_on_the_moves_that_the_kernel_allows)
{
	create_pair();
	EQUAL(modify(&A, IBV_QPS_INIT, INIT_MASK | MIGRATION), EINVAL);
	advance(&A, IBV_QPS_INIT);
	EQUAL(modify(&A, IBV_QPS_RTR, RTR_MASK | MIGRATION), EINVAL);
	advance(&A, IBV_QPS_RTR);
	OK(modify(&A, IBV_QPS_RTS, RTS_MASK | MIGRATION));
	OK(migrate(IBV_MIG_MIGRATED));
	EQUAL(modify(&A, IBV_QPS_SQD, IBV_QP_STATE | MIGRATION), EINVAL);
	OK(modify(&A, IBV_QPS_SQD, IBV_QP_STATE));
	OK(migrate(IBV_MIG_MIGRATED));
	OK(modify(&A, IBV_QPS_RTS, IBV_QP_STATE | MIGRATION));
	EQUAL(modify(&A, IBV_QPS_ERR, IBV_QP_STATE | MIGRATION), EINVAL);
	EQUAL(query(&A, MIGRATION).path_mig_state, IBV_MIG_MIGRATED);
	advance(&B, IBV_QPS_RTS);
	exchange(1, 0);
}

CASE(nothing_can_be_armed)
{
	rc_pair();
	EQUAL(migrate(IBV_MIG_REARM), EOPNOTSUPP);
	EQUAL(migrate(IBV_MIG_ARMED), EOPNOTSUPP);
	EQUAL(migrate(3), EINVAL);
	expect_state(&A, IBV_QPS_RTS);
}

CASE(ud_has_no_path)
{
	ud_pair();
	EQUAL(migrate(IBV_MIG_MIGRATED), EINVAL);
}
