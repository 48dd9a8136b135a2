// Runs the kernels' work on several threads: those of OpenMP if the process has loaded it, and otherwise new ones.
#include <atomic>
#include <chrono>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#include <dlfcn.h>

#include "api.h"

namespace kvdelta {
namespace {

using OpenMPParallel = void (*)(void (*)(void*), void*, unsigned, unsigned);

// torch's OpenMP workers spin for a while after each operation. Borrowing them, when the process has them, is
// faster than starting threads that compete with them, and needs no link against either library.
template <class Function>
Function from_openmp(const char* name) { return reinterpret_cast<Function>(dlsym(RTLD_DEFAULT, name)); }

struct Job {
  void (*work)(void*, int);
  void* context;
  std::atomic<bool> out_of_memory{false};
  std::atomic<Index> finished{0};
};

void run(Job* job, int thread) {
  try {
    job->work(job->context, thread);
  } catch (const std::bad_alloc&) {
    job->out_of_memory = true;
  }
}

}  // namespace

void limit_threads(int threads) {
  if (const auto limit = from_openmp<void (*)(int)>("omp_set_num_threads")) limit(threads);
}

// A short wait spins. A long one means that the other thread has lost its core, and sleeping offers it this one.
void wait_for(const std::atomic<Index>& count, Index least) {
  using namespace std::chrono;
  if (count.load(std::memory_order_acquire) >= least) return;
  const auto patience = steady_clock::now() + microseconds(200);
  while (count.load(std::memory_order_acquire) < least)
    if (steady_clock::now() > patience) std::this_thread::sleep_for(microseconds(20));
}

void on_threads(int threads, void (*work)(void*, int), void* context) {
  static const auto parallel = from_openmp<OpenMPParallel>("GOMP_parallel");
  static const auto number = from_openmp<int (*)()>("omp_get_thread_num");
  static const auto team = from_openmp<int (*)()>("omp_get_num_threads");
  Job job{work, context};
  if (threads <= 1) {
    run(&job, 0);
  } else if (parallel && number && team) {
    const auto member = [](void* shared) {
      Job* job = static_cast<Job*>(shared);
      run(job, number());
      // OpenMP's own barrier spins for milliseconds, on the very core that a late thread could use.
      ++job->finished, wait_for(job->finished, team());
    };
    parallel(member, &job, static_cast<unsigned>(threads), 0);
  } else {
    std::vector<std::thread> helpers;
    helpers.reserve(threads);
    try {
      for (int i = 1; i < threads; ++i) helpers.emplace_back(run, &job, i);
    } catch (const std::system_error&) {
      // Threads steal each other's tasks, so those that did start will finish them all.
    }
    run(&job, 0);
    for (auto& helper : helpers) helper.join();
  }
  if (job.out_of_memory) throw std::bad_alloc();
}

}  // namespace kvdelta
