// A parallel loop for kernels that last tens of microseconds, less than it takes to wake a sleeping thread.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif
#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

namespace {

class ThreadPool {
 public:
  void start(int threads) {
    std::lock_guard<std::mutex> turn(turn_);
    if (shares_) return;
    size_ = threads;
    shares_.reset(new Share[threads]);
    for (int id = 1; id < threads; id++) std::thread([this, id] { serve(id); }).detach();
  }

  int size() const { return size_; }

  // Calls task(i) for i in [0, count), on the caller and on whichever workers turn up in time.
  template <class F>
  void run(int64_t count, const F& task) {
    if (count <= 1 || size_ == 1) {
      for (int64_t i = 0; i < count; i++) task(i);
      return;
    }
    std::lock_guard<std::mutex> turn(turn_);
    task_ = &task;
    call_ = [](const void* f, int64_t i) { (*static_cast<const F*>(f))(i); };
    for (int id = 0; id < size_; id++) {
      shares_[id].next = count * id / size_;
      shares_[id].end = count * (id + 1) / size_;
    }
    caller_cpu_ = current_cpu();
    open_ = true;
    epoch_++;
    if (sleepers_) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    work(0);
    open_ = false;
    for (int spins = 0; working_; spins++) relax(spins);
  }

 private:
  // Each thread starts on a contiguous share, which keeps its prefetches useful, then helps with the others.
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  static void relax(int spins) {
    if (spins % 64 == 63) return std::this_thread::yield();  // XLA's and Python's threads need these cores too
#if defined(__SSE2__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  // The calling XLA thread does so too. Otherwise a result would depend on the thread that computed it.
  static void flush_subnormals() {
#if defined(__SSE2__)
    _mm_setcsr(_mm_getcsr() | 0x8040);
#elif defined(__aarch64__)
    uint64_t control;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    asm volatile("msr fpcr, %0" : : "r"(control | 1 << 24));
#endif
  }

#if defined(__linux__)
  static int current_cpu() { return sched_getcpu(); }

  // XLA calls from a thread that has just woken, and Linux may put it on a worker's core and leave it there for
  // milliseconds while another core idles.
  static void leave_cpu(int cpu) {
    cpu_set_t allowed, others;
    if (cpu < 0 || current_cpu() != cpu || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    others = allowed;
    CPU_CLR(cpu, &others);
    if (CPU_COUNT(&others) && !sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
  }
#else
  static int current_cpu() { return -1; }
  static void leave_cpu(int) {}
#endif

  void work(int id) {
    for (int other = 0; other < size_; other++) {
      Share& share = shares_[(id + other) % size_];
      for (int64_t i; share.next < share.end && (i = share.next++) < share.end;) call_(task_, i);
    }
  }

  void serve(int id) {
    flush_subnormals();
    using Clock = std::chrono::steady_clock;
    for (uint64_t seen = 0;;) {
      const auto patience = Clock::now() + std::chrono::microseconds(1000);
      for (int spins = 0; epoch_ == seen && Clock::now() < patience; spins++) relax(spins);
      if (epoch_ == seen) {
        std::unique_lock<std::mutex> lock(sleep_);
        sleepers_++;
        wake_.wait(lock, [&] { return epoch_ != seen; });
        sleepers_--;
      }
      seen = epoch_;
      leave_cpu(caller_cpu_);
      working_++;  // before reading open_: the caller clears that first, then waits for this count
      if (open_) work(id);
      working_--;
    }
  }

  int size_ = 1;
  std::unique_ptr<Share[]> shares_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  std::atomic<uint64_t> epoch_{0};
  std::atomic<bool> open_{false};
  std::atomic<int> working_{0}, sleepers_{0}, caller_cpu_{-1};
  std::mutex turn_, sleep_;
  std::condition_variable wake_;
};

// Never destroyed: its threads outlive static destructors.
ThreadPool* shared_pool = nullptr;

ThreadPool& pool() { return *shared_pool; }

}  // namespace
