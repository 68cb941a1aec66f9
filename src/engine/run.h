// The one executor: fills a sink's units on threads, with reads, computing and writes overlapped.
#pragma once
#include <map>

#include "engine/plan.h"
#include "tensorferry/error.h"

namespace tensorferry {

// Hears of each tensor that draws on a damaged chunk, one call at a time. The units with that chunk are
// dropped.
using DamageHandler = std::function<void(std::size_t tensor, const Error& error)>;

// Hears of each unit once it is written, on the thread that wrote it, with the values that each tensor lost
// in it.
using UnitHandler = std::function<void(std::int64_t number, const std::map<std::size_t, Loss>& losses)>;

// Without reading data, throws Error that names the tensors whose files are absent or cut short. Returns
// notes.
[[nodiscard]] std::vector<std::string> survey(const std::vector<Tensor>& tensors);

// Returns, for each of the sink's tensors, the values that its arithmetic lost. With no `on_damage`, the
// first error stops the run and is thrown.
std::vector<Loss> run(Sink& sink, const Plan& plan, const Resources& resources,
                      const DamageHandler& on_damage = {}, const UnitHandler& on_written = {});

}  // namespace tensorferry
