#include "requests.h"

#include <atomic>
#include <exception>
#include <stdexcept>

namespace {

// Returns whether the extension's call may go on.
using Server = bool (*)(const char* request, const int64_t* arguments, int64_t count,
                        int64_t* answer);

// This is null once Python shuts down. The destructors of an extension's statics run later still.
std::atomic<Server> server;

}  // namespace

int64_t kernelgauge::ask_with(const char* request, std::initializer_list<int64_t> arguments) {
  int64_t answer = 0;
  const Server serve = server;
  const bool goes_on = !serve || serve(request, arguments.begin(), arguments.size(), &answer);
  if (!goes_on && std::uncaught_exceptions() == 0) {
    throw std::runtime_error("kernelgauge stopped this call of the extension");
  }
  return answer;
}

extern "C" void kernelgauge_connect(Server serve) {
  server = serve;
}

extern "C" void kernelgauge_refuse(const char* name) {
  kernelgauge::ask("refuse", name);
}
