/* The loops of ranks.rs that have a row, on MPI. Two ranks: ranks WORK BYTES SECONDS */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { WORDS = 1 << 16, BATCH = 1000, IN_FLIGHT = 64 };
static int rank;
static double seconds;

static double one_sided(int is_allocated, int accumulates)
{
	uint64_t one = 1, random = 1, done = 0, *memory = calloc(WORDS, 8);
	double rate = 0;
	MPI_Win win;

	if (is_allocated)
		MPI_Win_allocate(WORDS * 8, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &win);
	else
		MPI_Win_create(memory, WORDS * 8, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0) {
		double start = MPI_Wtime();

		MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, win);
		for (; MPI_Wtime() - start < seconds; done += BATCH) {
			for (int i = 0; i < BATCH; i++) {
				random = random * 6364136223846793005u + 1;
				MPI_Aint at = random >> 48;

				if (accumulates)
					MPI_Accumulate(&one, 1, MPI_UINT64_T, 1, at, 1, MPI_UINT64_T, MPI_SUM, win);
				else
					MPI_Put(&one, 1, MPI_UINT64_T, 1, at, 1, MPI_UINT64_T, win);
			}
			MPI_Win_flush(1, win);
		}
		MPI_Win_unlock(1, win);
		rate = done / (MPI_Wtime() - start);
	}
	MPI_Barrier(MPI_COMM_WORLD);
	MPI_Win_free(&win);
	return rate;
}

static void stream(char *buffer, int size, long count)
{
	MPI_Request requests[IN_FLIGHT];

	for (long done = 0; done < count; done += IN_FLIGHT) {
		int batch = MIN(IN_FLIGHT, count - done);

		for (int i = 0; i < batch; i++)
			if (rank == 0)
				MPI_Isend(buffer, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
			else
				MPI_Irecv(buffer, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
		MPI_Waitall(batch, requests, MPI_STATUSES_IGNORE);
	}
}

static void ping_pong(char *buffer, int size, long count)
{
	for (long turn = 0; turn < count; turn++)
		if (turn % 2 == rank)
			MPI_Send(buffer, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
		else
			MPI_Recv(buffer, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/* Doubles the count until a run is long enough, and gives that run's rate. */
static double messages(void (*loop)(char *, int, long), int size)
{
	char *buffer = memset(malloc(size), 1, size);

	for (long count = 2;; count *= 2) {
		MPI_Barrier(MPI_COMM_WORLD);
		double took = MPI_Wtime();

		loop(buffer, size, count);
		MPI_Barrier(MPI_COMM_WORLD);
		took = MPI_Wtime() - took;
		MPI_Bcast(&took, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
		if (took >= seconds / 2 && count >= 16) {
			free(buffer);
			return count / took;
		}
	}
}

static double measure(const char *work, int size)
{
	int is_allocated = strstr(work, "allocated") != NULL, puts = strstr(work, "put") != NULL;

	if (puts || strstr(work, "accumulate"))
		return one_sided(is_allocated, !puts);
	return messages(strcmp(work, "ping-pong") ? stream : ping_pong, size);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	seconds = atof(argv[3]);
	double rate = measure(argv[1], atoi(argv[2]));

	if (rank == 0)
		printf("%f\n", rate);
	return MPI_Finalize();
}
