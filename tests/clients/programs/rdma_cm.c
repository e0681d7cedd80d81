/* The corners of librdmacm that its own examples leave out, in one process. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
	((condition) ? 0 : (printf("line %d: %s (%m)\n", __LINE__, #condition), exit(1), 0))
#define FAILS(call, error) CHECK((call) == -1 && errno == (error))

static struct rdma_event_channel *near, *far;
/* The last event, and its private data. */
static struct rdma_cm_event event;
static char data[256];

static struct sockaddr *at(const char *ip, int port)
{
	static struct sockaddr_in address = {.sin_family = AF_INET};

	address.sin_port = htons(port);
	CHECK(inet_pton(AF_INET, ip, &address.sin_addr) == 1);
	return (struct sockaddr *)&address;
}

static int comes(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *got;

	CHECK(!rdma_get_cm_event(channel, &got));
	event = *got;
	if (got->param.conn.private_data)
		memcpy(data, got->param.conn.private_data, got->param.conn.private_data_len);
	rdma_ack_cm_event(got);
	return event.event == type;
}

static struct rdma_cm_id *new_id(struct rdma_event_channel *channel, enum rdma_port_space space)
{
	struct rdma_cm_id *id;

	CHECK(!rdma_create_id(channel, &id, NULL, space));
	return id;
}

static void add_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr wanted = {.cap = {4, 4, 1, 1, 32}, .qp_type = id->qp_type};

	CHECK(!rdma_create_qp(id, NULL, &wanted));
}

static struct rdma_cm_id *call(enum rdma_port_space space, int port, struct rdma_conn_param terms)
{
	struct rdma_cm_id *id = new_id(near, space);
	uint8_t class = 0x60, timeout = 18;

	CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &class, 1));
	if (space == RDMA_PS_TCP)
		CHECK(!rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	CHECK(!rdma_resolve_addr(id, NULL, at("127.0.0.1", port), 1000));
	CHECK(comes(near, RDMA_CM_EVENT_ADDR_RESOLVED));
	CHECK(!strcmp(ibv_get_device_name(id->verbs->device), "bnxt_re0") && id->port_num == 1);
	CHECK(!rdma_resolve_route(id, 1000) && comes(near, RDMA_CM_EVENT_ROUTE_RESOLVED));
	CHECK(id->route.num_paths == 1 && id->route.path_rec->mtu == IBV_MTU_4096);
	add_qp(id);
	CHECK(!rdma_connect(id, &terms));
	return id;
}

static void binding(void)
{
	struct rdma_cm_id *id = new_id(near, RDMA_PS_TCP);
	long wide = 1;

	FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &wide, sizeof(wide)), EINVAL);
	FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, NULL, 1), EFAULT);
	FAILS(rdma_bind_addr(id, at("127.0.0.1", 7471)), EADDRNOTAVAIL);
	CHECK(!rdma_bind_addr(id, at("0.0.0.0", 0)) && !id->verbs && rdma_get_src_port(id));
	/* An address that is reserved for documentation. Nothing is sent to it. */
	CHECK(!rdma_resolve_addr(id, NULL, at("203.0.113.7", 7471), 1000));
	CHECK(comes(near, RDMA_CM_EVENT_ADDR_ERROR) && event.status == -EHOSTUNREACH);
	CHECK(!rdma_destroy_id(id));
}

static void refusals(void)
{
	struct rdma_conn_param hello = {.private_data = "hello", .private_data_len = 6};
	struct rdma_cm_id *service = new_id(far, RDMA_PS_UDP);

	call(RDMA_PS_TCP, 9, hello);
	CHECK(comes(near, RDMA_CM_EVENT_REJECTED) && event.status == 8);
	call(RDMA_PS_TCP, 7471, hello);
	CHECK(comes(far, RDMA_CM_EVENT_CONNECT_REQUEST));
	CHECK(event.param.conn.private_data_len == 56 && !strcmp(data, "hello"));
	CHECK(!rdma_reject(event.id, "busy", 5));
	CHECK(comes(near, RDMA_CM_EVENT_REJECTED) && event.status == 28);
	CHECK(event.param.conn.private_data_len == 148 && !strcmp(data, "busy"));

	CHECK(!rdma_bind_addr(service, at("127.0.0.1", 7471)));
	FAILS(rdma_join_multicast(service, at("239.0.0.1", 0), NULL), EOPNOTSUPP);
	CHECK(!rdma_listen(service, 0));
	call(RDMA_PS_UDP, 7471, hello);
	CHECK(comes(far, RDMA_CM_EVENT_CONNECT_REQUEST));
	CHECK(event.param.ud.private_data_len == 180 && !strcmp(data, "hello"));
	CHECK(!rdma_reject(event.id, "away", 5));
	CHECK(comes(near, RDMA_CM_EVENT_UNREACHABLE) && event.status == 2 && !strcmp(data, "away"));
}

static void connection(void)
{
	struct rdma_conn_param asked = {.responder_resources = 2, .initiator_depth = 3, .retry_count = 5};
	struct rdma_cm_id *active = call(RDMA_PS_TCP, 7471, asked), *passive;
	struct rdma_event_channel *other = rdma_create_event_channel();
	struct ibv_qp_init_attr created;
	struct ibv_qp_attr found;
	struct ibv_wc done;
	char inbox[8];

	CHECK(comes(far, RDMA_CM_EVENT_CONNECT_REQUEST));
	CHECK(event.param.conn.responder_resources == 3 && event.param.conn.initiator_depth == 2);
	CHECK(event.param.conn.qp_num == active->qp->qp_num);
	add_qp(passive = event.id);
	CHECK(rdma_get_dst_port(passive) == rdma_get_src_port(active));
	CHECK(!rdma_post_recv(passive, NULL, inbox, 8, rdma_reg_msgs(passive, inbox, 8)));
	CHECK(!rdma_accept(passive, NULL));
	CHECK(comes(near, RDMA_CM_EVENT_ESTABLISHED) && event.param.conn.private_data_len == 196);
	FAILS(rdma_notify(passive, IBV_EVENT_COMM_EST), EISCONN);
	CHECK(!rdma_migrate_id(passive, other) && comes(other, RDMA_CM_EVENT_ESTABLISHED));

	CHECK(!ibv_query_qp(passive->qp, &found, IBV_QP_AV | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT, &created));
	CHECK(found.ah_attr.grh.traffic_class == 0x60 && found.timeout == 18 && found.retry_cnt == 5);
	CHECK(!rdma_post_send(active, NULL, "arrived", 8, NULL, IBV_SEND_INLINE));
	CHECK(rdma_get_recv_comp(passive, &done) == 1 && !done.status && !strcmp(inbox, "arrived"));

	CHECK(!rdma_disconnect(active) && comes(other, RDMA_CM_EVENT_DISCONNECTED));
	CHECK(!rdma_disconnect(passive) && comes(near, RDMA_CM_EVENT_DISCONNECTED));
	CHECK(comes(near, RDMA_CM_EVENT_TIMEWAIT_EXIT));
#ifdef RAI_DNS /* Since rdma_write_cm_event. */
	struct rdma_cm_event *posted;

	CHECK(!rdma_write_cm_event(active, RDMA_CM_EVENT_USER, -4, 1ULL << 40));
	CHECK(!rdma_get_cm_event(near, &posted) && posted->event == RDMA_CM_EVENT_USER);
	CHECK(posted->status == -4 && posted->param.arg == 1ULL << 40 && !rdma_ack_cm_event(posted));
#endif
	rdma_destroy_qp(active);
	CHECK(!rdma_destroy_id(active));
}

static void on_alarm(int signal)
{
	(void)signal;
}

static void *await_address(void *unused)
{
	CHECK(comes(near, RDMA_CM_EVENT_ADDR_RESOLVED));
	return unused;
}

static void waiting(void)
{
	struct itimerval often = {{0, 5000}, {0, 5000}}, never = {0};
	struct pollfd readable = {near->fd, POLLIN};
	struct rdma_cm_event *none;
	pthread_t thread;
	void *result;

	CHECK(!poll(&readable, 1, 0) && !fcntl(near->fd, F_SETFL, O_NONBLOCK));
	FAILS(rdma_get_cm_event(near, &none), EAGAIN);
	CHECK(!fcntl(near->fd, F_SETFL, 0));

	sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm}, NULL);
	setitimer(ITIMER_REAL, &often, NULL);
	FAILS(rdma_get_cm_event(near, &none), EINTR);
	setitimer(ITIMER_REAL, &never, NULL);

	sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm, .sa_flags = SA_RESTART}, NULL);
	pthread_create(&thread, NULL, await_address, NULL);
	for (int i = 0; i < 10; i++)
		usleep(2000), pthread_kill(thread, SIGALRM);
	CHECK(!rdma_resolve_addr(new_id(near, RDMA_PS_TCP), NULL, at("127.0.0.1", 9), 1000));
	CHECK(!pthread_join(thread, &result));

	for (int delay = 0; delay <= 20000; delay += 20000) {
		pthread_create(&thread, NULL, await_address, NULL);
		usleep(delay);
		CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result));
		CHECK(result == PTHREAD_CANCELED);
	}
}

static void forking(void)
{
	struct rdma_cm_id *id;
	int status;

	if (!fork()) {
		FAILS(rdma_create_id(near, &id, NULL, RDMA_PS_TCP), EACCES);
		rdma_destroy_event_channel(far);
		id = new_id(rdma_create_event_channel(), RDMA_PS_TCP);
		FAILS(rdma_bind_addr(id, at("0.0.0.0", 7471)), EADDRNOTAVAIL);
		CHECK(!rdma_bind_addr(id, at("0.0.0.0", 7472)));
		exit(0);
	}
	CHECK(wait(&status) > 0 && !status);
}

int main(void)
{
	struct rdma_cm_id *listener;

	CHECK((near = rdma_create_event_channel()) && (far = rdma_create_event_channel()));
	listener = new_id(far, RDMA_PS_TCP);
	CHECK(!rdma_bind_addr(listener, at("0.0.0.0", 7471)) && !rdma_listen(listener, 0));
	binding();
	waiting();
	forking();
	refusals();
	connection();
	return 0;
}
