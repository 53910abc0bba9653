// A block is a host thread, and its CUDA threads are fibers that take turns at barriers, which
// costs a fraction of the system's switch between threads. This file is built without a sanitiser,
// so ThreadSanitizer sees only the orderings that CUDA gives.
#include <cuda_runtime.h>
#include <semaphore.h>
#include <ucontext.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>

#ifdef SANITIZE_thread
#include <sanitizer/tsan_interface.h>
#define UNDER_TSAN(...) __VA_ARGS__
#else
#define UNDER_TSAN(...)
#endif

namespace cuda_on_host {
namespace {

constexpr unsigned kWarp = 32;

struct Fiber {
  ucontext_t context;
  void* identity = nullptr;  // ThreadSanitizer's

  void switch_to(Fiber& next) {
    UNDER_TSAN(__tsan_switch_to_fiber(next.identity, __tsan_switch_to_fiber_no_sync));
    swapcontext(&context, &next.context);
  }
};

struct Barrier {
  unsigned arrived = 0;
  unsigned round = 0;
  // Rounds take turns at two clocks, or a thread that runs ahead would seem ordered before the
  // rest.
  std::array<char, 2> clocks;
};

void wait(sem_t& semaphore) {
  while (sem_wait(&semaphore) != 0) {  // a signal interrupts it
  }
}

struct Block;
thread_local Block* this_block = nullptr;

struct Block {
  const std::function<void()>* kernel = nullptr;
  unsigned grid = 0;
  sem_t start, done;
  Fiber host;
  std::array<Fiber, kThreadsPerBlock> threads;
  std::array<std::array<char, 1 << 18>, kThreadsPerBlock> stacks;
  Barrier whole, end;
  std::array<Barrier, kThreadsPerBlock / kWarp> warps;
  std::array<std::array<uint64_t, kThreadsPerBlock>, 2> mail;
  std::array<double, kThreadsPerBlock> shared;

  // Runs the other threads of this one's group of `size`, until all have come to the barrier.
  // Returns whether this one came last.
  bool meet(Barrier& barrier, unsigned size) {
    if (++barrier.arrived == size) {
      barrier.arrived = 0;
      ++barrier.round;
      return true;
    }
    const unsigned own = threadIdx.x, next = own - own % size + (own + 1) % size;
    for (const unsigned round = barrier.round; barrier.round == round;) {
      threadIdx.x = next;
      threads[own].switch_to(threads[next]);
    }
    return false;
  }

  void synchronise(Barrier& barrier, unsigned size) {
    [[maybe_unused]] char* const clock = &barrier.clocks[barrier.round % 2];
    UNDER_TSAN(__tsan_release(clock));
    meet(barrier, size);
    UNDER_TSAN(__tsan_acquire(clock));
  }

  // A thread synchronises only with the host at its start and end, which hides no race.
  [[noreturn]] static void run_thread() {
    for (Block& block = *this_block;;) {
      UNDER_TSAN(__tsan_acquire(&block.host));
      (*block.kernel)();
      UNDER_TSAN(__tsan_release(&block.end));
      if (block.meet(block.end, kThreadsPerBlock)) {
        block.threads[threadIdx.x].switch_to(block.host);
      }
    }
  }

  [[noreturn]] void serve(unsigned index) {
    this_block = this;
    blockIdx.x = index;
    threadIdx.x = 0;
    UNDER_TSAN(host.identity = __tsan_get_current_fiber());
    for (int thread = 0; thread < kThreadsPerBlock; ++thread) {
      ucontext_t& context = threads[thread].context;
      getcontext(&context);
      context.uc_stack = {stacks[thread].data(), 0, stacks[thread].size()};
      makecontext(&context, run_thread, 0);
      context.uc_stack = {};  // or AddressSanitizer clears the stack's guards at every switch
      UNDER_TSAN(threads[thread].identity = __tsan_create_fiber(0));
    }
    for (;;) {
      wait(start);
      gridDim.x = grid;
      UNDER_TSAN(__tsan_release(&host));
      host.switch_to(threads[threadIdx.x]);
      UNDER_TSAN(__tsan_acquire(&end));
      sem_post(&done);
    }
  }
};

struct Card {
  std::mutex launching;
  std::array<Block, kBlocks> blocks{};

  Card() {
    for (unsigned index = 0; index < kBlocks; ++index) {
      sem_init(&blocks[index].start, 0, 0);
      sem_init(&blocks[index].done, 0, 0);
      std::thread([this, index] { blocks[index].serve(index); }).detach();
    }
  }
};

std::array<std::atomic<int64_t>, 3> counters;

}  // namespace

void count(Counter counter, int64_t more) {
  counters.at(counter) += more;
}

void run_grid(unsigned blocks, const std::function<void()>& kernel) {
  static auto* const card = new Card;  // its threads outlive the program's destructors
  const std::lock_guard lock(card->launching);
  for (unsigned index = 0; index < blocks; ++index) {
    card->blocks[index].kernel = &kernel;
    card->blocks[index].grid = blocks;
    sem_post(&card->blocks[index].start);
  }
  for (unsigned index = 0; index < blocks; ++index) {
    wait(card->blocks[index].done);
  }
}

void* shared_memory(size_t bytes) {
  if (bytes > sizeof(this_block->shared)) {
    std::abort();
  }
  return this_block->shared.data();
}

// Two mailboxes take turns, so one meeting is enough. As in CUDA, it orders no memory.
uint64_t exchange(uint64_t value, int lane_mask) {
  const unsigned own = threadIdx.x;
  Barrier& warp = this_block->warps[own / kWarp];
  auto& mail = this_block->mail[warp.round % 2];
  mail[own] = value;
  this_block->meet(warp, kWarp);
  return mail[own ^ lane_mask];
}

}  // namespace cuda_on_host

void __syncthreads() {
  using namespace cuda_on_host;
  this_block->synchronise(this_block->whole, kThreadsPerBlock);
}

void __syncwarp() {
  using namespace cuda_on_host;
  this_block->synchronise(this_block->warps[threadIdx.x / kWarp], kWarp);
}

extern "C" [[gnu::visibility("default")]] int64_t read_counter(int counter) {
  return cuda_on_host::counters.at(counter);
}

extern "C" [[gnu::visibility("default")]] void pretend(int processors, bool is_capturing) {
  cuda_on_host::pretence = {processors, is_capturing};
  cuda_on_host::grids.clear();
}

// The blocks of that launch since `pretend`, or 0 past the last.
extern "C" [[gnu::visibility("default")]] int read_grid(int launch) {
  return launch < std::ssize(cuda_on_host::grids) ? int(cuda_on_host::grids[launch]) : 0;
}
