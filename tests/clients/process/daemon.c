/* A daemon, which makes its first connections when its standard input ends. */
#include "traffic.h"

#include <rdma/rdma_cma.h>
#include <stdio.h>

CASE(daemon_outlives_its_launcher)
{
	rdma_free_devices(MADE(rdma_get_devices(NULL)));
	OK(daemon(true, true));
	OK(read(STDIN_FILENO, &(char){ 0 }, 1));
	use_cm_peer(spawn(cm_peer));
	puts("the daemon has connected");
}
