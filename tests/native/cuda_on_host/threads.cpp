#include <cuda_runtime.h>
#include <pthread.h>
#include <semaphore.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>

namespace cuda_on_host {
namespace {

constexpr int kWarp = 32;
constexpr int kThreads = kBlocks * kThreadsPerBlock;

// Workers synchronise only with the launching thread, which hides no race between them.
struct Card {
  std::mutex launching;
  const std::function<void()>* kernel = nullptr;
  unsigned blocks = 0;
  std::array<sem_t, kThreads> start;
  sem_t done;
  std::array<pthread_barrier_t, kBlocks> block_barriers;
  std::array<pthread_barrier_t, kThreads / kWarp> warp_barriers;
  std::array<std::array<uint64_t, kThreads>, 2> mail;
  std::array<std::array<double, kThreadsPerBlock>, kBlocks> shared;

  Card() {
    sem_init(&done, 0, 0);
    for (auto& barrier : block_barriers) {
      pthread_barrier_init(&barrier, nullptr, kThreadsPerBlock);
    }
    for (auto& barrier : warp_barriers) {
      pthread_barrier_init(&barrier, nullptr, kWarp);
    }
    for (int thread = 0; thread < kThreads; ++thread) {
      sem_init(&start[thread], 0, 0);
      std::thread([this, thread] { work(thread); }).detach();
    }
  }

  static void wait(sem_t& semaphore) {
    while (sem_wait(&semaphore) != 0) {  // a signal interrupts it
    }
  }

  [[noreturn]] void work(int thread) {
    threadIdx.x = thread % kThreadsPerBlock;
    blockIdx.x = thread / kThreadsPerBlock;
    for (;;) {
      wait(start[thread]);
      gridDim.x = blocks;
      (*kernel)();
      sem_post(&done);
    }
  }
};

Card& card() {
  static auto* const instance = new Card;  // its threads outlive the program's destructors
  return *instance;
}

unsigned this_thread() {
  return blockIdx.x * kThreadsPerBlock + threadIdx.x;
}

std::array<std::atomic<int64_t>, 3> counters;

}  // namespace

void count(Counter counter, int64_t more) {
  counters.at(counter) += more;
}

void run_grid(unsigned blocks, const std::function<void()>& kernel) {
  Card& gpu = card();
  const std::lock_guard lock(gpu.launching);
  gpu.kernel = &kernel;
  gpu.blocks = blocks;
  for (unsigned thread = 0; thread < blocks * kThreadsPerBlock; ++thread) {
    sem_post(&gpu.start[thread]);
  }
  for (unsigned thread = 0; thread < blocks * kThreadsPerBlock; ++thread) {
    Card::wait(gpu.done);
  }
}

void* shared_memory(size_t bytes) {
  auto& memory = card().shared[blockIdx.x];
  if (bytes > sizeof(memory)) {
    std::abort();
  }
  return memory.data();
}

// Two mailboxes take turns, so one barrier is enough.
uint64_t exchange(uint64_t value, int lane_mask) {
  thread_local unsigned turn = 0;
  auto& mail = card().mail[turn++ % 2];
  mail[this_thread()] = value;
  __syncwarp();
  return mail[this_thread() ^ lane_mask];
}

}  // namespace cuda_on_host

void __syncthreads() {
  pthread_barrier_wait(&cuda_on_host::card().block_barriers[blockIdx.x]);
}

void __syncwarp() {
  using namespace cuda_on_host;
  pthread_barrier_wait(&card().warp_barriers[this_thread() / kWarp]);
}

extern "C" [[gnu::visibility("default")]] int64_t read_counter(int counter) {
  return cuda_on_host::counters.at(counter);
}
