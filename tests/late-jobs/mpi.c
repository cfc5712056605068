// An MPI job with a fault that the file `plan` turns on and off. `support/late_job.rs` writes it.
// Its arguments are the ranks' CPUs, the microseconds of work in an iteration, and `pipeline`,
// `non-blocking` or `even`.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/filter.h>
#include <mpi.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SLEEP = 1, DROP = 6, IO, LOCK, OTHER_CALL, OTHER_SIZE, CUT_OFF, END };
enum { IN_TURN = -1, ALL = -2, ELEMENTS = 1024 };

struct plan {
  int64_t fault, victim, delay_us, every, count;
};

static void compute(int64_t us) {
  for (double until = MPI_Wtime() + (double)us / 1e6; MPI_Wtime() < until;) {
  }
}

static void doze(int64_t us) { usleep(us); }

static void dawdle(int64_t us) {
  for (double until = MPI_Wtime() + (double)us / 1e6; until > MPI_Wtime();) {
  }
}

static void listen_in_vain(int64_t us) {
  fd_set none;
  FD_ZERO(&none);
  select(1, &none, NULL, NULL, &(struct timeval){us / 1000000, us % 1000000});
}

// Every socket drops the packets that come in, unless a random number has one of these bits.
static void drop_packets(uint32_t bits) {
  struct sock_filter code[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, SKF_AD_OFF + SKF_AD_RANDOM),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, bits, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, 0),
      BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
  };
  struct sock_fprog filter = {sizeof code / sizeof *code, code};
  for (int socket = 3; socket < 64; socket++) setsockopt(socket, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter);
}

static void pin(char *list, int rank) {
  int cpus[8], count = 0;
  for (char *word = strtok(list, ","); word && count < 8; word = strtok(NULL, ",")) cpus[count++] = atoi(word);
  if (count == 0) abort();
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpus[rank % count], &set);
  sched_setaffinity(0, sizeof set, &set);
}

int main(int argc, char **argv) {
  static double data[ELEMENTS];
  int rank, ranks;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  volatile struct plan *plan = mmap(NULL, sizeof *plan, PROT_READ | PROT_WRITE, MAP_SHARED, open("plan", O_RDWR), 0);
  if (argc != 4 || plan == MAP_FAILED) return 1;
  pin(argv[1], rank);
  int work_us = atoi(argv[2]), is_pipeline = strcmp(argv[3], "pipeline") == 0;
  int overlaps = strcmp(argv[3], "non-blocking") == 0;
  MPI_Bcast(data, ELEMENTS, MPI_DOUBLE, 0, MPI_COMM_WORLD);
  for (int64_t iteration = 0;; iteration++) {
    struct plan now = *plan;
    int is_due = now.fault && now.every && iteration % now.every == 0;
    if (is_due && now.victim == IN_TURN) now.victim = iteration / now.every % ranks;
    if (is_due && (now.victim == rank || now.victim == ALL)) {
      if (now.fault == SLEEP) doze(now.delay_us);
      else if (now.fault == DROP) drop_packets(63);
      else if (now.fault == CUT_OFF) drop_packets(0);
      else if (now.fault == IO) listen_in_vain(now.delay_us);
      else if (now.fault == OTHER_CALL) MPI_Barrier(MPI_COMM_WORLD);
      else if (now.fault == END) _exit(0);
      else dawdle(now.delay_us);
    }
    data[1] = (double)(iteration + rank);
    MPI_Request request = MPI_REQUEST_NULL;
    if (overlaps) MPI_Iallreduce(MPI_IN_PLACE, data, ELEMENTS, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &request);
    if (is_pipeline && rank > 0) MPI_Recv(data, 1, MPI_DOUBLE, rank - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    compute(work_us);
    if (is_pipeline && rank + 1 < ranks) MPI_Send(data, 1, MPI_DOUBLE, rank + 1, 0, MPI_COMM_WORLD);
    if (overlaps) MPI_Wait(&request, MPI_STATUS_IGNORE);
    else MPI_Allreduce(MPI_IN_PLACE, data, ELEMENTS, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    if (2 * (int64_t)data[1] != ranks * (2 * iteration + ranks - 1)) abort();
    if (rank == 0) plan->count = iteration;
  }
}
