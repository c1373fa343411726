// The library's only translation unit, and the functions that Python calls through ctypes.
#include "cuda_variants.h"
#include "graph.h"
#include "hooks.h"
#include "operators.h"

// These come from libtorch_python, which torch has loaded by the time that they are called.
PyObject* THPGenerator_Wrap(const at::Generator& generator);
at::Generator THPGenerator_Unwrap(PyObject* object);
namespace torch {
void translate_exception_to_python(const std::exception_ptr& exception);
}

using namespace card;

namespace {

// Sets the Python exception that torch would, and ctypes then raises it.
template <typename Function>
auto raising(Function function) -> decltype(function()) {
  try {
    return function();
  } catch (...) {
    torch::translate_exception_to_python(std::current_exception());
    return decltype(function())();
  }
}

// A device of -1 stands for pinned memory.
const Heap& heap_of(int device) {
  return device < 0 ? pinned_heap() : memory_of(device).heap;
}

}  // namespace

extern "C" {

int card_count() {
  return device_count();
}

bool card_is_visible() {
  return any_card_visible();
}

bool card_in_bad_fork() {
  return in_bad_fork();
}

int card_physical(int device) {
  return visible_cards()[device];
}

void card_initialize() {
  raising([] {
    c10::SetAllocator(c10::kCUDA, &card_allocator);
    c10::SetCPUAllocator(new WatchedHostAllocator);
    register_cuda_variants();
    register_operators();
  });
}

int card_current_device() {
  return current_device;
}

void card_set_device(int device) {
  raising([=] { current_device = checked_device(device); });
}

int64_t card_current_stream(int device) {
  return current_stream(device).id();
}

void card_set_stream(int device, int64_t id) {
  current_stream_ids[device] = id;
}

double card_milliseconds_between(const Event* start, const Event* end) {
  return raising([=] { return milliseconds_between(*start, *end); });
}

PyObject* card_default_generator(int device) {
  return THPGenerator_Wrap(default_generator(device));
}

int card_sticky_error() {
  return sticky_error;
}

const char* card_describe(int code) {
  return describe(code);
}

void card_end_context(int code) {
  end_context(code);
}

void card_spend(double bytes) {
  spend(current_device, bytes);
}

int card_sync_debug_mode() {
  return sync_debug_mode;
}

void card_set_sync_debug_mode(int mode) {
  sync_debug_mode = mode;
}

void* card_heap_base(int device) {
  return heap_of(device).base();
}

size_t card_heap_extent(int device) {
  return heap_of(device).extent();
}

void card_resize_storage(c10::StorageImpl* storage, size_t bytes) {
  raising([=] { resize(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage), bytes); });
}

double card_memory_fraction(int device) {
  return raising([=] { return memory_of(device).fraction; });
}

void card_set_memory_fraction(double fraction, int device) {
  raising([=] { memory_of(device).fraction = fraction; });
}

bool card_is_capturing() {
  return is_capturing(current_device);
}

void card_capture_launch(void (*launch)()) {
  raising([=] { add_node(current_device, launch); });
}

Graph* card_graph_new() {
  return new Graph;
}

void card_graph_delete(Graph* graph) {
  delete graph;
}

void card_graph_register_generator(Graph* graph, PyObject* generator) {
  raising([=] { graph->register_generator(THPGenerator_Unwrap(generator)); });
}

void card_graph_begin(Graph* graph, Pool pool) {
  raising([=] { graph->begin(pool); });
}

size_t card_graph_end(Graph* graph) {
  return raising([=] { return graph->end(); });
}

void card_graph_replay(Graph* graph) {
  raising([=] { graph->replay(); });
}

}  // extern "C"
