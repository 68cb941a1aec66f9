#include "run/load.h"

#include "core/error.h"
#include "format/orbax/optimizer_item.h"

namespace tensorferry {

Origin load_first(const Origins& origins, Peers& peers,
                  const std::function<void(const Checkpoint&, Origin)>& attempt,
                  std::vector<std::string>& notes) {
  const auto resume = [&](const Checkpoint& checkpoint) { attempt(checkpoint, Origin::kRun); };
  if (origins.run != nullptr && origins.run->restore(std::nullopt, resume, notes)) return Origin::kRun;
  for (const auto& entry :
       {std::pair(Origin::kHuggingFace, origins.hugging_face), std::pair(Origin::kWeights, origins.weights),
        std::pair(Origin::kState, origins.state)}) {
    if (entry.second.empty()) continue;
    peers.together([&] {
      const Checkpoint checkpoint = open_checkpoint(entry.second);
      if (entry.first == Origin::kState && checkpoint.format != Checkpoint::Format::kOrbax &&
          !origins.has_conversion) {
        throw advise(
            invalid("{} is safetensors, whose flat names do not say where a training state keeps each tensor",
                    checkpoint.location.shown()),
            {},
            "pass conversion_fn, a function from a dict of its tensors to the nested state; or, for a "
            "Hugging Face model, pass it as hf_path");
      }
      attempt(entry.first == Origin::kState ? orbax::with_optimizer_item(checkpoint) : checkpoint,
              entry.first);
    });
    return entry.first;
  }
  return Origin::kNothing;
}

}  // namespace tensorferry
