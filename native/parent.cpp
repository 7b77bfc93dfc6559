// Ends a worker process once its parent is gone, even if the worker is stuck holding the GIL.
// Linux's parent-death signal would not do: it also fires when only the parent's thread ends.
#include "arrays.h"

#ifndef _WIN32
#include <signal.h>
#include <unistd.h>

#include <thread>
#endif

namespace feedline {

void bind_parent([[maybe_unused]] nb::module_& module) {
#ifndef _WIN32
  module.def("exit_with_parent", [](int parent) {
    std::thread([parent] {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_BLOCK, &all, nullptr);  // Signals are for Python's threads.
      while (getppid() == parent) usleep(500000);
      _exit(0);
    }).detach();
  });
#endif
}

}  // namespace feedline
