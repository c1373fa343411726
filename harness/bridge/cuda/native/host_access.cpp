// Sees host code touch device memory. While an extension's own code runs, the pages of its tensors
// are closed. The first access to one is noted, and is then let through.

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include <cstdint>
#include <mutex>
#include <vector>

namespace {

struct Pages {
  char* begin;
  char* end;
};

std::mutex mutex;
std::vector<Pages> closed;
bool is_watching = false;  // One thread watches at a time.
pthread_t watcher;
struct sigaction earlier_action;
char* volatile touched;

void protect(const Pages& pages, int protection) {
  mprotect(pages.begin, pages.end - pages.begin, protection);
}

void on_fault(int, siginfo_t* info, void*) {
  char* address = static_cast<char*>(info->si_addr);
  for (const Pages& pages : closed) {
    if (pages.begin <= address && address < pages.end) {
      protect(pages, PROT_READ | PROT_WRITE);
      if (touched == nullptr && pthread_equal(pthread_self(), watcher)) {
        touched = address;
      }
      return;
    }
  }
  // This is a real crash. The instruction runs again, and the earlier handler gets the signal.
  sigaction(SIGSEGV, &earlier_action, nullptr);
}

}  // namespace

extern "C" void kernelgauge_close_pages(const Pages* pages, int64_t count) {
  const std::lock_guard lock(mutex);
  if (is_watching || count == 0) {
    return;
  }
  is_watching = true;
  watcher = pthread_self();
  touched = nullptr;
  closed.assign(pages, pages + count);
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &action, &earlier_action);
  for (const Pages& range : closed) {
    protect(range, PROT_NONE);
  }
}

// Returns the first address that was touched, or null.
extern "C" void* kernelgauge_open_pages() {
  const std::lock_guard lock(mutex);
  if (!is_watching || !pthread_equal(pthread_self(), watcher)) {
    return nullptr;
  }
  for (const Pages& range : closed) {
    protect(range, PROT_READ | PROT_WRITE);
  }
  sigaction(SIGSEGV, &earlier_action, nullptr);
  is_watching = false;
  return touched;
}
