/* Traffic in both directions with another process, which calls the same function. */
#ifndef TRAFFIC_H
#define TRAFFIC_H

#include "harness.h"

/* The process that was spawned is the second. */
enum turn { FIRST, SECOND };

/* Creates A and B, and connects each to the other process's other one. */
void connect_both_ways(int socket, enum turn turn);

/* Sends one message from A, and takes one at B. */
void send_both_ways(int socket);

/* Each process makes an rdma_cm connection to the other, and sends one message on it. */
void call_both_ways(int socket, enum turn turn);

/* Bodies for spawn(). Each does nothing until it is told to, so it can be a late arrival. */
void verbs_peer(int socket);
void cm_peer(int socket);

/* Starts such a peer, exchanges one message each way, and expects its exit. */
void use_verbs_peer(struct process peer);
void use_cm_peer(struct process peer);

/* Starts a verbs_peer and leaves it connected, for use_old_peer(). */
void befriend(struct process peer);
void use_old_peer(struct process peer);

#endif
