// Scratch memory and the division of work among threads.

template <class T>
class Buffer {
 public:
  explicit Buffer(Index count) : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))), count_(count) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { ::operator delete(data_, kAlignment); }
  operator T*() const { return data_; }
  void clear() { std::memset(data_, 0, count_ * sizeof(T)); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* data_;
  Index count_;
};

// Hands out tasks. Each thread takes its own run of them first, and then steals from the others. In consecutive kernels
// a thread therefore gets the same rows, which are still in its core's cache.
class Tasks {
 public:
  struct alignas(64) Run { std::atomic<Index> next; Index stop; };

  Tasks(Run* runs, int count, int own) : runs_(runs), count_(count), at_(own), left_(count) {}

  bool take(Index& task) {
    for (; left_; --left_, at_ = (at_ + 1) % count_)
      if ((task = runs_[at_].next.fetch_add(1, std::memory_order_relaxed)) < runs_[at_].stop) return true;
    return false;
  }

 private:
  Run* runs_;
  int count_, at_, left_;
};

// Runs `worker(tasks)` on each thread, so that a worker allocates its scratch once for all the tasks that it takes.
template <class Worker>
void share(Index count, int threads, Worker worker) {
  if (count < 2 || threads < 1) threads = 1;
  Buffer<Tasks::Run> runs(threads);
  for (int i = 0; i < threads; ++i) new (runs + i) Tasks::Run{{count * i / threads}, count * (i + 1) / threads};
  auto work = [&](int thread) {
    Tasks tasks(runs, threads, thread % threads);
    worker(tasks);
  };
  on_threads(threads, [](void* f, int thread) { (*static_cast<decltype(work)*>(f))(thread); }, &work);
}
