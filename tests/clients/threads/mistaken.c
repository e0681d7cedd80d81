/* Real mistakes, which valgrind or ThreadSanitizer must still report. */
#include "harness.h"

#include <stdio.h>

static int counter;

static void *count_arrivals(void *unused)
{
	received(1);
	counter++;
	return unused;
}

/* The send's completion does not order the two threads. */
CASE(race_after_completions)
{
	rc_pair();
	receive(1, 8);
	pthread_t thread = start_thread(count_arrivals, NULL);

	run(request(IBV_WR_SEND, 1, SGE(A.mr, 0, 8)));
	counter++;
	OK(pthread_join(thread, NULL));
}

static uint8_t *receive_into_heap(void)
{
	uint8_t *memory = MADE(malloc(64));

	rc_pair();
	OK(ibv_dereg_mr(B.mr));
	B.mr = reg(memory, 64, LOCAL);
	receive(1, 64);
	return memory;
}

CASE(use_of_bytes_that_did_not_arrive)
{
	uint8_t *memory = receive_into_heap();

	run(request(IBV_WR_SEND, 1, SGE(A.mr, 0, 20)));
	if (memory[received(1).byte_len] == 7)
		puts("seven");
}

CASE(receive_into_freed_memory)
{
	free(receive_into_heap());
	run(request(IBV_WR_SEND, 1, SGE(A.mr, 0, 20)));
	received(1);
}

CASE(leaked_domains)
{
	open_device();
	for (int i = 0; i < 3; i++)
		MADE(ibv_alloc_pd(context));
}
