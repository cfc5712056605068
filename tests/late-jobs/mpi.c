// An MPI job with a fault that the file `plan` turns on and off. `support/late_job.rs` writes it.
// Its arguments are the ranks' CPUs, the microseconds of work in an iteration, and `pipeline` or `even`.
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SLEEP = 1, IN_TURN = -1, ELEMENTS = 1024 };

struct plan {
  int64_t fault, victim, delay_us, every, count;
};

static void compute(int64_t us) {
  for (double until = MPI_Wtime() + (double)us / 1e6; MPI_Wtime() < until;) {
  }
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
  MPI_Bcast(data, ELEMENTS, MPI_DOUBLE, 0, MPI_COMM_WORLD);
  for (int64_t iteration = 0;; iteration++) {
    struct plan now = *plan;
    if (now.fault && now.every && iteration % now.every == 0 &&
        rank == (now.victim == IN_TURN ? iteration / now.every % ranks : now.victim)) {
      if (now.fault == SLEEP) usleep(now.delay_us);
      else compute(now.delay_us);
    }
    if (is_pipeline && rank > 0) MPI_Recv(data, 1, MPI_DOUBLE, rank - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    compute(work_us);
    if (is_pipeline && rank + 1 < ranks) MPI_Send(data, 1, MPI_DOUBLE, rank + 1, 0, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, data, ELEMENTS, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) plan->count = iteration;
  }
}
