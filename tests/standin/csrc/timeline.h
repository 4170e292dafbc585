// The order in which a GPU would be allowed to run what it is given, kept as vector clocks.
// Kernels really run at once. Two that touch the same bytes in no fixed order are reported as a hazard.
#pragma once
#include <ATen/ATen.h>
#include <torch/csrc/utils/pybind.h>

#include <fstream>
#include <future>
#include <iostream>
#include <set>

namespace standin {
using at::Tensor;
using Lane = int64_t;  // a stream of a device or, if negative, a communicator
using Clock = std::map<Lane, int64_t>;
using Running = std::shared_future<void>;  // a collective, the one kind of work that really takes time

struct Use {
  Lane lane;
  int64_t tick, begin, end;
  bool written, freed;
  std::string what;
  Running running;
};

// What a device storage owns.
struct Block {
  c10::Storage host;
  int64_t bytes;
  Lane home;  // the stream it was allocated on
  std::vector<Use> uses;
  std::set<Lane> recorded;
};

struct Access { Block* block; int64_t begin, end; bool written; };

// A non-blocking copy between the device and pinned memory, which lasts until the host has waited for it.
struct Transfer { Lane lane; int64_t tick; Tensor pinned, values; bool to_host; std::string what; };

// The innermost Python lines outside torch and this package.
inline std::string site(int depth) {
  py::gil_scoped_acquire gil;
  std::string text;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none() && depth; frame = frame.attr("f_back")) {
    std::string module = py::str(frame.attr("f_globals").attr("get")("__name__")), top = module.substr(0, module.find('.'));
    if (top == "torch" || top == "standin" || top == "contextlib" || module.ends_with(".nvtx")) continue;
    text += (text.empty() ? " at " : " < ") + module + ":" + std::string(py::str(frame.attr("f_lineno")));
    depth--;
  }
  return text;
}

inline bool is_done(const Running& running) { return running.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }

inline void block_on(const std::vector<Running>& all) {
  std::optional<py::gil_scoped_release> released;
  if (!all.empty() && PyGILState_Check()) released.emplace();
  for (auto& running : all) running.get();
}

// No method takes the GIL, or lets a tensor die, while it holds the lock.
class Timeline {
 public:
  struct Place { int64_t tick; std::vector<Running> after; };  // `after` must end before the bytes are touched
  const bool tracing = getenv("STANDIN_TRACE");

  Place enqueue(Lane lane, std::string what, const std::vector<Access>& accesses, Running running = {}) {
    if (tracing) what += site(4);
    Place place;
    std::set<std::string> clashes;
    {
      std::lock_guard guard(lock_);
      Clock& clock = clocks_[lane];
      merge(clock, finished_);
      place.tick = ++clock[lane];
      if (running.valid()) collectives_.push_back({lane, place.tick, 0, 0, false, false, "", running});
      for (auto& access : accesses)
        for (auto& use : access.block->uses) {
          if (use.end <= access.begin || access.end <= use.begin || !(use.written || access.written)) continue;
          if (use.running.valid()) place.after.push_back(use.running);
          if (!covers(clock, use)) clashes.insert((use.freed ? "may reuse the memory of " : "races with ") + use.what);
        }
      for (auto& access : accesses) {
        std::erase_if(access.block->uses, [&](const Use& use) {
          const bool within = access.begin <= use.begin && use.end <= access.end && (access.written || !use.written);
          return use.freed || covers(finished_, use) || (within && !use.running.valid() && (use.lane == lane || access.written));
        });
        access.block->uses.push_back({lane, place.tick, access.begin, access.end, access.written, false, what, running});
      }
    }
    for (auto& clash : clashes) report(what + (tracing ? " " : site(4) + " ") + clash);
    return place;
  }

  Clock mark(Lane lane) { std::lock_guard guard(lock_); return clocks_[lane]; }
  void order(Lane lane, const Clock& after) { std::lock_guard guard(lock_); merge(clocks_[lane], after); }

  Clock everything() {
    std::lock_guard guard(lock_);
    Clock all;
    for (auto& [lane, clock] : clocks_) merge(all, clock);
    return all;
  }

  bool is_finished(const Clock& clock) {
    std::lock_guard guard(lock_);
    return std::ranges::all_of(clock, [&](auto& entry) { return finished_[entry.first] >= entry.second; });
  }

  bool could_be_finished(const Clock& clock) { return std::ranges::all_of(collectives_in(clock), is_done); }

  // The host waits. With a reason, that counts as a synchronisation.
  void finish(const Clock& clock, const std::string& reason = "") {
    if (!reason.empty()) count("sync " + reason + site(tracing ? 4 : 1));
    block_on(collectives_in(clock));
    {
      std::lock_guard guard(lock_);
      merge(finished_, clock);
      std::erase_if(collectives_, [&](auto& use) { return covers(finished_, use); });
    }
    land([&](const Transfer& transfer) { return covers(finished_, transfer); });
  }

  void begin(Transfer transfer) { std::lock_guard guard(lock_); transfers_.push_back(std::move(transfer)); }

  void land(const std::function<bool(const Transfer&)>& is_due) {
    std::list<Transfer> due;
    {
      std::lock_guard guard(lock_);
      for (auto at = transfers_.begin(); at != transfers_.end();)
        if (auto transfer = at++; is_due(*transfer)) due.splice(due.end(), transfers_, transfer);
    }
    for (auto& t : due)
      if (t.to_host) memcpy(t.pinned.data_ptr(), t.values.data_ptr(), t.values.nbytes());
      else if (memcmp(t.pinned.data_ptr(), t.values.data_ptr(), t.values.nbytes()))
        report("the host changed pinned memory without waiting for " + t.what);
  }

  // A caching allocator gives freed memory to its own stream at once, whatever other streams are doing with it.
  void allocated(Block& block) {
    std::lock_guard guard(lock_);
    auto& leftovers = leftovers_[block.home];
    std::erase_if(leftovers, [&](auto& use) { return covers(clocks_[block.home], use) || covers(finished_, use); });
    for (auto& use : leftovers) if (block.bytes && block.bytes <= use.end) block.uses.push_back(use);
  }

  void freed(const Block& block) {
    std::lock_guard guard(lock_);
    for (auto& use : block.uses)
      if (use.lane != block.home && !use.freed && !std::ranges::any_of(block.recorded, [&](Lane lane) { return covers(clocks_[lane], use); }))
        leftovers_[block.home].push_back({use.lane, use.tick, 0, block.bytes, true, true, use.what, {}});
  }

  void record_stream(Block& block, Lane lane) { std::lock_guard guard(lock_); if (lane != block.home) block.recorded.insert(lane); }

  void count(const std::string& key, int64_t amount = 1) { std::lock_guard guard(lock_); counts_[key] += amount; }
  auto counts() { std::lock_guard guard(lock_); return counts_; }

  void report(const std::string& text) {
    std::lock_guard guard(lock_);
    if (counts_["hazard " + text]++) return;
    std::cerr << "standin: " + text + "\n";
    if (const char* path = getenv("STANDIN_REPORT")) std::ofstream(path, std::ios::app) << text + "\n";
  }

 private:
  static void merge(Clock& into, const Clock& from) { for (auto& [lane, tick] : from) into[lane] = std::max(into[lane], tick); }

  static bool covers(const Clock& clock, const auto& work) {
    auto found = clock.find(work.lane);
    return found != clock.end() && found->second >= work.tick;
  }

  std::vector<Running> collectives_in(const Clock& clock) {
    std::lock_guard guard(lock_);
    std::vector<Running> found;
    for (auto& use : collectives_) if (covers(clock, use)) found.push_back(use.running);
    return found;
  }

  std::mutex lock_;
  std::map<Lane, Clock> clocks_;  // what the next work on each lane comes after
  Clock finished_;                // what the host has waited for
  std::vector<Use> collectives_;
  std::list<Transfer> transfers_;
  std::map<Lane, std::vector<Use>> leftovers_;
  std::map<std::string, int64_t> counts_;
};

inline Timeline& timeline = *new Timeline;  // Tensors may outlive static objects.
}  // namespace standin
