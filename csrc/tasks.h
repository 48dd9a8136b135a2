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

class Tasks {
 public:
  explicit Tasks(Index count) : count_(count) {}
  bool take(Index& task) { return (task = next_.fetch_add(1, std::memory_order_relaxed)) < count_; }

 private:
  std::atomic<Index> next_{0};
  Index count_;
};

// Runs `worker(tasks)` on each thread, so that a worker allocates its scratch once for all the tasks that it takes.
template <class Worker>
void share(Index count, int threads, Worker worker) {
  Tasks tasks(count);
  auto work = [&] { worker(tasks); };
  on_threads(count > 1 ? threads : 1, [](void* f) { (*static_cast<decltype(work)*>(f))(); }, &work);
}
