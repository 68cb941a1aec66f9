// A ProcessGroup whose processes are threads.
#pragma once
#include <barrier>

#include "core/process_group.h"

namespace tensorferry {

class ThreadGroup : public ProcessGroup {
 public:
  // What the members of one group share.
  struct Room {
    explicit Room(std::size_t size) : all_here(static_cast<std::ptrdiff_t>(size)), messages(size) {}

    std::barrier<> all_here;
    std::vector<std::string> messages;
    Verdict verdict;
  };

  ThreadGroup(Room& room, std::size_t rank)
      : room_(room), rank_(static_cast<int>(rank)), size_(static_cast<int>(room.messages.size())) {}
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

 protected:
  std::vector<std::string> gather(std::string message, int leader) override {
    room_.messages[rank_] = std::move(message);
    room_.all_here.arrive_and_wait();
    std::vector<std::string> messages;
    if (rank_ == leader)
      messages.assign(std::make_move_iterator(room_.messages.begin()),
                      std::make_move_iterator(room_.messages.end()));
    return messages;
  }

  Reply scatter(const Verdict* verdict) override {
    if (verdict != nullptr) room_.verdict = *verdict;
    room_.all_here.arrive_and_wait();
    const auto own = room_.verdict.own.find(rank_);
    return {room_.verdict.common, own == room_.verdict.own.end() ? "" : own->second};
  }

 private:
  Room& room_;
  int rank_;
  int size_;
};

}  // namespace tensorferry
