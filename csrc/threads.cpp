#include <atomic>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#ifndef _WIN32
#include <dlfcn.h>
#endif

#include "api.h"

namespace kvdelta {
namespace {

using OpenMPParallel = void (*)(void (*)(void*), void*, unsigned, unsigned);

// torch's OpenMP workers spin for a while after each operation. Borrowing them, when the process has them, is
// faster than starting threads that compete with them, and needs no link against either library.
OpenMPParallel loaded_openmp() {
#ifdef _WIN32
  return nullptr;
#else
  static const auto found = reinterpret_cast<OpenMPParallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  return found;
#endif
}

struct Job {
  void (*work)(void*);
  void* context;
  std::atomic<bool> out_of_memory{false};
};

void run(void* pointer) {
  auto& job = *static_cast<Job*>(pointer);
  try {
    job.work(job.context);
  } catch (const std::bad_alloc&) {
    job.out_of_memory = true;
  }
}

}  // namespace

void limit_threads(int threads) {
#ifndef _WIN32
  if (const auto limit = reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"))) limit(threads);
#endif
}

void on_threads(int threads, void (*work)(void*), void* context) {
  Job job{work, context};
  if (threads <= 1) {
    run(&job);
  } else if (const auto parallel = loaded_openmp()) {
    parallel(run, &job, static_cast<unsigned>(threads), 0);
  } else {
    std::vector<std::thread> helpers;
    helpers.reserve(threads);
    try {
      for (int i = 1; i < threads; ++i) helpers.emplace_back(run, &job);
    } catch (const std::system_error&) {
      // Tasks come from a shared counter, so the threads that did start finish them all.
    }
    run(&job);
    for (auto& helper : helpers) helper.join();
  }
  if (job.out_of_memory) throw std::bad_alloc();
}

}  // namespace kvdelta
