// Some of a sink's units, as a sink of their own, so that one output can be made in several runs.
#pragma once
#include "core/sink.h"

namespace tensorferry {

class Subset : public Sink {
 public:
  Subset(Sink& all, std::vector<std::int64_t> numbers) : all_(all), numbers_(std::move(numbers)) {}

  [[nodiscard]] const std::vector<Tensor>& tensors() const override { return all_.tensors(); }
  [[nodiscard]] std::int64_t unit_count() const override { return std::ssize(numbers_); }
  [[nodiscard]] Unit unit(std::int64_t number) const override { return all_.unit(numbers_[number]); }
  [[nodiscard]] int writers() const override { return all_.writers(); }
  [[nodiscard]] bool is_remote() const override { return all_.is_remote(); }
  [[nodiscard]] MemoryNeed own_memory(std::int64_t bytes) const override { return all_.own_memory(bytes); }
  void with_memory(MutableBytes memory, std::int64_t payload,
                   const std::function<void()>& run_units) override {
    all_.with_memory(memory, payload, run_units);
  }
  Bytes encode(std::int64_t number, MutableBytes buffer) override {
    return all_.encode(numbers_[number], buffer);
  }
  void write(std::int64_t number, Bytes encoded) override { all_.write(numbers_[number], encoded); }

 private:
  Sink& all_;
  std::vector<std::int64_t> numbers_;
};

}  // namespace tensorferry
