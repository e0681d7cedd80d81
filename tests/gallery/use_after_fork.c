/*
 * A child process uses its parent's device.
 *
 * Says: process {child}: alloc_pd failed with EACCES: this device was opened before a fork
 */
#include "gallery.h"

int main(void)
{
	struct end e = alone(IBV_QPT_RC);

	int status;

	if (!fork()) {
		printf("child=%d\n", getpid());
		_exit(!ibv_alloc_pd(e.context));
	}
	must(wait(&status) > 0 && status == 0);
}
