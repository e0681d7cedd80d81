/*
 * A child process uses its parent's CQ.
 *
 * Says: process {child}: destroy_cq failed with EACCES: this object was made before a fork
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	int status;

	if (!fork()) {
		printf("child=%d\n", getpid());
		_exit(ibv_destroy_cq(e.cq) != 0);
	}
	must(wait(&status) > 0 && status == 0);
}
