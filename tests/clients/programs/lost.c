/* Registered memory that goes where no hook sees it fails requests, and not the process. */
#include "../../conformance/harness.h"

#include <setjmp.h>
#include <sys/syscall.h>
#include <sys/time.h>

enum { SIZE = 128 * 1024 };
enum loss { UNMAPPED, FORBIDDEN, READ_ONLY, TRUNCATED };

static const uint32_t lengths[] = { 3, 8, 1000, SIZE };

static long past_libc(long number, void *memory, size_t length, long argument)
{
	asm volatile("syscall" : "+a"(number) : "D"(memory), "S"(length), "d"(argument) : "rcx", "r11", "memory");
	return number;
}

static struct ibv_mr *lost_region(enum loss loss)
{
	int file = memfd_create("lost", 0);

	OK(ftruncate(file, SIZE));
	void *memory = MADE(mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
	struct ibv_mr *mr = reg(memory, SIZE, LOCAL | REMOTE);

	if (loss == UNMAPPED)
		OK(past_libc(SYS_munmap, memory, SIZE, 0));
	else if (loss == TRUNCATED)
		OK(ftruncate(file, 0));
	else
		OK(past_libc(SYS_mprotect, memory, SIZE, loss == READ_ONLY ? PROT_READ : PROT_NONE));
	close(file);
	return mr;
}

/* The exchange maps all that the device needs, so that nothing takes the lost address. */
static void fresh_pair(void)
{
	rc_pair();
	exchange(9, 0);
}

static void for_each_loss(void (*attempt)(enum loss, uint32_t length))
{
	for (enum loss loss = UNMAPPED; loss <= TRUNCATED; loss++)
		for (size_t i = 0; i < COUNT(lengths); i++) {
			fresh_pair();
			attempt(loss, lengths[i]);
		}
}

static void aim_at_lost(enum ibv_wr_opcode opcode, enum loss loss, uint32_t length)
{
	struct ibv_mr *mr = lost_region(loss);
	struct ibv_send_wr wr = request(opcode, 1, SGE(A.mr, 0, length));

	aim(&wr, (uintptr_t)mr->addr, mr->rkey);
	if (opcode == IBV_WR_RDMA_READ && loss == READ_ONLY)
		run(wr);
	else
		run_failing(wr, IBV_WC_REM_ACCESS_ERR);
}

static void write_from(enum loss loss, uint32_t length)
{
	struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE, 1, SGE(lost_region(loss), 0, length));

	if (loss == READ_ONLY)
		run(wr);
	else
		run_failing(wr, IBV_WC_LOC_PROT_ERR);
}

static void read_into(enum loss loss, uint32_t length)
{
	run_failing(request(IBV_WR_RDMA_READ, 1, SGE(lost_region(loss), 0, length)), IBV_WC_LOC_PROT_ERR);
}

static void receive_in(enum loss loss, uint32_t length)
{
	receive_into(2, SGE(lost_region(loss), 0, length), 1);
	run_failing(request(IBV_WR_SEND, 1, SGE(A.mr, 0, length)), IBV_WC_REM_OP_ERR);
	completes(B.recv_cq, 2, IBV_WC_LOC_PROT_ERR);
}

static void write_to(enum loss loss, uint32_t length)
{
	aim_at_lost(IBV_WR_RDMA_WRITE, loss, length);
}

static void read_from(enum loss loss, uint32_t length)
{
	aim_at_lost(IBV_WR_RDMA_READ, loss, length);
}

static void use_atomic(enum loss loss, uint32_t length)
{
	aim_at_lost(length > 8 ? IBV_WR_ATOMIC_CMP_AND_SWP : IBV_WR_ATOMIC_FETCH_AND_ADD, loss, 8);
}

CASE(local_memory_is_lost)
{
	for_each_loss(write_from);
	for_each_loss(read_into);
	for_each_loss(receive_in);
}

CASE(remote_memory_is_lost)
{
	for_each_loss(write_to);
	for_each_loss(read_from);
	for_each_loss(use_atomic);
}

static sigjmp_buf after_fault;
static volatile int faults_seen;

static void on_fault(int number)
{
	faults_seen++;
	siglongjmp(after_fault, number);
}

/* The program's handler, installed before or after the device opens, gets its own faults only. */
static void share_the_signal(void)
{
	struct sigaction seen;

	OK(sigaction(SIGSEGV, NULL, &seen));
	EQUAL(seen.sa_handler == on_fault, true);
	write_from(FORBIDDEN, 1000);
	EQUAL(faults_seen, 0);
	if (!sigsetjmp(after_fault, 1))
		*(volatile char *)lost_region(FORBIDDEN)->addr = 1;
	EQUAL(faults_seen, 1);
}

CASE(handler_installed_first)
{
	signal(SIGSEGV, on_fault);
	fresh_pair();
	share_the_signal();
}

CASE(handler_installed_later)
{
	fresh_pair();
	OK(sigaction(SIGSEGV, &(struct sigaction){ .sa_handler = on_fault }, NULL));
	share_the_signal();
}

static char *volatile guard_page;
static volatile int alarms_ended;

static void touch_guard_page(int number)
{
	*guard_page = 1;
	mprotect(guard_page, PAGE, PROT_NONE);
	alarms_ended++;
}

static void open_guard_page(int number)
{
	faults_seen++;
	mprotect(guard_page, PAGE, PROT_WRITE);
}

/* A handler starts with the registers of the copy that it interrupts, but its fault is its own. */
CASE(handler_faults_in_the_middle_of_a_copy)
{
	struct itimerval often = { { .tv_usec = 500 }, { .tv_usec = 500 } };

	config.buffer = 4 * MIB;
	rc_pair();
	guard_page = MADE(mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
	signal(SIGSEGV, open_guard_page);
	signal(SIGALRM, touch_guard_page);
	OK(setitimer(ITIMER_REAL, &often, NULL));
	while (alarms_ended < 200) {
		post(request(IBV_WR_RDMA_WRITE, 1, SGE(A.mr, 0, config.buffer)));
		spin_for_completion(A.send_cq, 1);
	}
	OK(setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL));
	EQUAL(faults_seen, alarms_ended);
}

CASE(every_signal_is_blocked)
{
	sigset_t all;

	sigfillset(&all);
	OK(pthread_sigmask(SIG_BLOCK, &all, NULL));
	fresh_pair();
	write_from(FORBIDDEN, 1000);
}

static void crash(int socket)
{
	(void)socket;
	OK(setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 }));
	fresh_pair();
	*(volatile char *)lost_region(FORBIDDEN)->addr = 1;
}

CASE(the_programs_own_fault_still_kills_it)
{
	int status;
	pid_t pid = spawn(crash).pid;

	EQUAL(waitpid(pid, &status, 0), pid);
	EQUAL(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV, true);
}

CASE(read_only_memory_is_not_registered_for_writing)
{
	open_device();
	void *memory = MADE(mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));

	refused("LOCAL_WRITE on a read-only page", !ibv_reg_mr(pd, memory, PAGE, LOCAL));
	EQUAL(errno, EFAULT);
	reg(memory, PAGE, IBV_ACCESS_REMOTE_READ);
}
