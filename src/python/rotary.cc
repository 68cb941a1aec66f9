// Gives the launcher the rotary frequencies of the forward pass, so that MaxText and `verify` agree.
#include "forward/rotary.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"

namespace tensorferry::python {

void bind_rotary(nb::module_& module) {
  module.def("rotary_frequencies", [](const std::string& scaling, std::int64_t size, double theta,
                                      double share, double original_length, bool truncates) {
    const RotarySettings settings{.scaling = parse_json(scaling),
                                  .theta = theta,
                                  .share = share,
                                  .length = original_length,
                                  .original_length = original_length,
                                  .truncates = truncates};
    RotaryFrequencies frequencies = rotary_frequencies(settings, size);
    return std::pair(std::move(frequencies.values), frequencies.gain);
  });
}

}  // namespace tensorferry::python
