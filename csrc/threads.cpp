// Runs the kernels' work on several threads: those of OpenMP if the process has loaded it, and otherwise a pool's.
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#ifndef _WIN32
#include <dlfcn.h>
#include <pthread.h>
#endif

#include "api.h"

namespace kvdelta {
namespace {

using OpenMPParallel = void (*)(void (*)(void*), void*, unsigned, unsigned);

// torch's OpenMP workers spin for a while after each operation. Borrowing them, when the process has them, is
// faster than waking threads that compete with them, and needs no link against either library.
template <class Function>
Function from_openmp([[maybe_unused]] const char* name) {
#ifdef _WIN32
  return nullptr;  // Windows has no table of a whole process's symbols.
#else
  return reinterpret_cast<Function>(dlsym(RTLD_DEFAULT, name));
#endif
}

// Spins for about as long as the Python between two kernels takes, and returns whether `is_ready` came true.
template <class Condition>
bool spin_until(Condition is_ready) {
  using namespace std::chrono;
  if (is_ready()) return true;
  for (const auto patience = steady_clock::now() + microseconds(200); steady_clock::now() < patience;)
    if (is_ready()) return true;
  return false;
}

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

// A thread that runs the jobs that it is offered, and sleeps when none has come for a while.
class Worker {
 public:
  ~Worker() { set(State::ending), thread_.join(); }

  void offer(Job* job, int number) { job_ = job, number_ = number, set(State::offered); }

  // Takes the offer back, or waits for the job's end if it has begun. A thread that never got a core delays nobody.
  void settle() {
    State expected = State::offered;
    if (!state_.compare_exchange_strong(expected, State::idle)) wait_until([&] { return state_ == State::idle; });
  }

 private:
  enum class State { idle, offered, working, ending };

  void serve() {
    for (State seen = State::idle; seen != State::ending;) {
      wait_until([&] { return state_ != State::idle; });
      if (state_.compare_exchange_strong(seen = State::offered, State::working)) run(job_, number_), set(State::idle);
    }
  }

  void set(State state) {
    std::unique_lock lock(mutex_);
    state_ = state;
    lock.unlock(), changed_.notify_all();
  }

  template <class Condition>
  void wait_until(Condition is_ready) {
    while (!spin_until(is_ready)) {
      std::unique_lock lock(mutex_);
      if (!is_ready()) changed_.wait(lock);
    }
  }

  Job* job_ = nullptr;
  int number_ = 0;
  std::atomic<State> state_{State::idle};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::thread thread_{&Worker::serve, this};  // Last, since it starts at once and uses the other members.
};

// The workers that no call is using. A call has its team to itself, so calls from several threads, or from inside a
// worker, never wait for each other.
class Pool {
 public:
  using Team = std::vector<std::unique_ptr<Worker>>;

  // A fork's child has none of these threads, so the idle ones end before it. The others' callers are not in the child.
  Pool() {
#ifndef _WIN32
    const auto before = [] { shared->mutex_.lock(), shared->idle_.clear(); };
    const auto after = [] { shared->mutex_.unlock(); };
    pthread_atfork(before, after, after);
#endif
  }

  // Returns fewer workers if the system has no more threads. Threads steal each other's tasks, so all still get done.
  Team take(size_t count) {
    Team team;
    team.reserve(count);
    const std::lock_guard lock(mutex_);
    for (; team.size() < count && !idle_.empty(); idle_.pop_back()) team.push_back(std::move(idle_.back()));
    try {
      while (team.size() < count) team.push_back(std::make_unique<Worker>());
    } catch (const std::system_error&) {
    }
    return team;
  }

  // The next call gets each worker under the same number, and so with the same rows, which are still in its core's cache.
  void give_back(Team team) {
    const std::lock_guard lock(mutex_);
    for (; !team.empty(); team.pop_back()) idle_.push_back(std::move(team.back()));
  }

  static Pool* const shared;  // Never destroyed, because other threads may still run kernels while the process exits.

 private:
  std::mutex mutex_;
  Team idle_;
};

Pool* const Pool::shared = new Pool;

void run_on_pool(Job* job, int threads) {
  Pool::Team team = Pool::shared->take(threads - 1);
  int number = 0;
  for (const auto& worker : team) worker->offer(job, ++number);
  run(job, 0);
  for (const auto& worker : team) worker->settle();
  Pool::shared->give_back(std::move(team));
}

// Returns false, having done nothing, if the process had no OpenMP when it first needed several threads.
bool run_on_openmp(Job* job, int threads) {
  static const auto parallel = from_openmp<OpenMPParallel>("GOMP_parallel");
  static const auto number = from_openmp<int (*)()>("omp_get_thread_num");
  static const auto team = from_openmp<int (*)()>("omp_get_num_threads");
  if (!parallel || !number || !team) return false;
  const auto member = [](void* shared) {
    Job* job = static_cast<Job*>(shared);
    run(job, number());
    // OpenMP's own barrier spins for milliseconds, on the very core that a late thread could use.
    ++job->finished, wait_for(job->finished, team());
  };
  parallel(member, job, static_cast<unsigned>(threads), 0);
  return true;
}

}  // namespace

void limit_threads(int threads) {
  if (const auto limit = from_openmp<void (*)(int)>("omp_set_num_threads")) limit(threads);
}

// A short wait spins. A long one means that the other thread has lost its core, and pausing offers it this one.
void wait_for(const std::atomic<Index>& count, Index least) {
  const auto is_ready = [&] { return count.load(std::memory_order_acquire) >= least; };
  if (spin_until(is_ready)) return;
  while (!is_ready()) {
#ifdef _WIN32
    std::this_thread::yield();  // The shortest sleep there can last 15 ms.
#else
    std::this_thread::sleep_for(std::chrono::microseconds(20));
#endif
  }
}

void on_threads(int threads, void (*work)(void*, int), void* context) {
  Job job{work, context};
  if (threads <= 1) run(&job, 0);
  else if (!run_on_openmp(&job, threads)) run_on_pool(&job, threads);
  if (job.out_of_memory) throw std::bad_alloc();
}

}  // namespace kvdelta
