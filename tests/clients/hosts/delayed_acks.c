/* A responder that has been replying, and then goes away in the manner that $LEAVE names. */
#include "ends.h"

#include <fcntl.h>
#include <sys/syscall.h>

enum { ROUNDS = 300 };

/* Both ends have a QP that sends and receives. */
static int open_both_ways(bool is_requester)
{
	int line = call(is_requester);

	open_device();
	create_end(&A, NULL, NULL);
	connect_over(line, &A);
	B = A;
	receive_into(0, SGE(A.mr, PAGE, 8), 1);
	meet(line);
	return line;
}

static void take_message(void)
{
	spin_for_completion(A.recv_cq, 0);
	receive_into(0, SGE(A.mr, PAGE, 8), 1);
}

static void send_message(void)
{
	post(request(IBV_WR_SEND, 1, SGE(A.mr, 0, 8)));
	spin_for_completion(A.send_cq, 1);
}

CASE(leaving_requester)
{
	int line = open_both_ways(true);

	for (int round = 0; round < ROUNDS; round++) {
		send_message();
		take_message();
	}
	send_message();
	if (strstr("destroy error stay", MADE(getenv("LEAVE"))))
		meet(line);
}

CASE(leaving_responder)
{
	const char *how = MADE(getenv("LEAVE"));
	char *arguments[] = { "true", NULL };
	int line = open_both_ways(false);

	for (int round = 0; round < ROUNDS; round++) {
		take_message();
		send_message();
	}
	spin_for_completion(A.recv_cq, 0);
	if (!strcmp(how, "exit"))
		exit(0);
	if (!strcmp(how, "_exit"))
		_exit(0);
	if (!strcmp(how, "exit_group"))
		syscall(SYS_exit_group, 0);
	if (!strcmp(how, "execlp"))
		execlp("true", "true", NULL);
	if (!strcmp(how, "fexecve"))
		fexecve(open("/bin/true", O_RDONLY), arguments, environ);
	if (!strcmp(how, "execve"))
		syscall(SYS_execve, "/bin/true", arguments, environ);
	if (!strcmp(how, "destroy"))
		OK(ibv_destroy_qp(A.qp));
	else if (!strcmp(how, "error"))
		OK(modify(&A, IBV_QPS_ERR, IBV_QP_STATE));
	else if (strcmp(how, "stay"))
		fail("it has not left");
	/* The requester's completion must not depend on this process's end. */
	meet(line);
}
