#include "cpu/own_threads.h"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace fsl {
namespace {

// A network's next layer comes within microseconds, and waking a sleeping thread takes tens.
constexpr std::chrono::microseconds kPatience{300};

class Team {
 public:
  explicit Team(unsigned threads) : threads(threads) {
    try {
      while (helpers_.size() + 1 < threads) helpers_.emplace_back([this] { help(); });
    } catch (const std::system_error&) {  // a limit on threads: fewer do the same work
    }
  }
  ~Team() {
    work_ = nullptr;
    announce([&] { ++round_; });
    for (std::thread& helper : helpers_) helper.join();
  }

  void run(void (*work)(void*), void* context) {
    work_ = work, context_ = context, busy_ = helpers_.size();
    announce([&] { ++round_; });
    work(context);
    wait_until([&] { return busy_ == 0; });
  }

  const unsigned threads;
  const pid_t process = getpid();

 private:
  void help() {
    for (unsigned done = 0;; ++done) {
      wait_until([&] { return round_ != done; });
      if (!work_) return;
      work_(context_);
      announce([&] { --busy_; });
    }
  }

  template <class Change>
  void announce(Change change) {
    const std::lock_guard lock(mutex_);
    change();
    changed_.notify_all();
  }

  template <class Condition>
  void wait_until(Condition condition) {
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    while (!condition()) {
      if (std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(mutex_);
        return changed_.wait(lock, condition);
      }
      std::this_thread::yield();
    }
  }

  void (*work_)(void*) = nullptr;
  void* context_ = nullptr;
  std::atomic<unsigned> round_{0}, busy_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::thread> helpers_;
};

// A forked process has its parent's team without the threads, and would wait for them for ever.
struct EndUnlessInherited {
  void operator()(Team* team) const {
    if (team->process == getpid()) delete team;
  }
};

}  // namespace

void fork_own_threads(void (*work)(void*), void* context, unsigned threads, unsigned) {
  thread_local std::unique_ptr<Team, EndUnlessInherited> team;
  if (!team || team->threads != threads || team->process != getpid()) team.reset(new Team(threads));
  team->run(work, context);
}

}  // namespace fsl
