// The least of a libibverbs and of a job on it, for C libraries that the other workloads cannot run on.
// With -DLIBRARY it is the library. Each post completes at once.

#include <infiniband/verbs.h>
#include <stdio.h>

struct ibv_qp *connected_queue_pair(void);

#ifdef LIBRARY

static int outstanding;

// A provider calls this through the dynamic linker, which is where the tap comes in.
int ibv_cmd_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask) {
    return !qp || !attributes || !mask;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
    outstanding++;
    return !qp || !request || !refused;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *found) {
    if (!cq || !room || !outstanding) return 0;
    outstanding--;
    *found = (struct ibv_wc){.opcode = IBV_WC_RDMA_WRITE, .qp_num = 5};
    return 1;
}

struct ibv_qp *connected_queue_pair(void) {
    static struct ibv_device device = {.name = "small_0"};
    static struct ibv_context context = {.device = &device, .ops = {.post_send = post_send, .poll_cq = poll_cq}};
    static struct ibv_cq cq = {.context = &context};
    static struct ibv_qp qp = {.context = &context, .send_cq = &cq, .recv_cq = &cq, .qp_num = 5, .qp_type = IBV_QPT_RC};
    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_RTR, .dest_qp_num = 9};
    return ibv_cmd_modify_qp(&qp, &attributes, IBV_QP_STATE | IBV_QP_DEST_QPN) ? NULL : &qp;
}

#else

static void *transfer(void *queue_pair) {
    struct ibv_qp *qp = queue_pair;
    struct ibv_sge buffer = {.length = 8};
    struct ibv_send_wr request = {.sg_list = &buffer, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED}, *refused;
    struct ibv_wc completion;
    for (int count = 0; count < 500; count++) {
        if (ibv_post_send(qp, &request, &refused) || ibv_poll_cq(qp->send_cq, 1, &completion) != 1) return NULL;
    }
    return qp;
}

// Makes 1,000 transfers of 8 bytes, half of them on a second thread.
int main(void) {
    pthread_t thread;
    void *qp = connected_queue_pair();
    if (!qp || pthread_create(&thread, NULL, transfer, qp) || pthread_join(thread, &qp) || !qp) return 1;
    return !transfer(qp) || puts("done") < 0;
}

#endif
