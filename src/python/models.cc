// Bindings that tell the launcher which model a checkpoint holds.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "lora/fingerprint.h"
#include "maxtext/wrapping.h"
#include "python/bindings.h"
#include "python/interruptible.h"
#include "store/any/locate.h"
#include "weights/load.h"
#include "weights/rest.h"
#include "weights/tokenizer_files.h"

namespace tensorferry::python {
namespace {

std::optional<ResolvedModel> model_in(const Checkpoint& checkpoint, const ModelOptions& options) {
  return interruptibly([&] {
    auto resolved = probe([&] { return std::optional(require_model(checkpoint, options)); });
    const ConversionRecord record = ConversionRecord::read(checkpoint.provenance);
    if (resolved && holds_maxtext_model(checkpoint.tree)) record.apply_to(resolved->model);
    return resolved;
  });
}

ResolvedModel with_config(ResolvedModel resolved, const std::string& text) {
  resolved.model.set_config(parse_config(resolved.config_text = text, kConfigFile));
  resolved.model.require_unambiguous();
  return resolved;
}

ResolvedModel with_tower(ResolvedModel resolved, bool is_wanted) {
  resolved.model.set_multimodal(is_wanted && resolved.model.has_tower());
  return resolved;
}

// Every process of a run calls this, so it reads only samples.
Provenance original_record(const Checkpoint& source, const ResolvedModel& resolved) {
  return interruptibly([&] {
    const auto weights = probe([&] { return load_weights(source, resolved); });
    return weights ? record_as_original(source, *weights, /*only_samples=*/true, {}).write() : Provenance();
  });
}

nb::dict contents_of(const ModelFiles& files) {
  nb::dict contents;
  for (const auto& [name, location] : files) {
    const std::string content = interruptibly([&file = location] { return file.read(kGiB); });
    contents[name.c_str()] = nb::bytes(content.data(), content.size());
  }
  return contents;
}

nb::list terms_of(const TreeBuilder& builder) {
  nb::list all;
  for (const lora::SumTerms& terms : lora::sum_terms(builder.tree))
    all.append(
        nb::make_tuple(terms.kind, terms.place.axis, shape_tuple(terms.place.layers), terms.multipliers));
  return all;
}

}  // namespace

void bind_models(nb::module_& module) {
  nb::class_<ResolvedModel>(module, "Model")
      .def_static("of", model_in)
      .def_static("named", [](const ModelOptions& options) { return model_in({}, options); })
      .def("with_config", with_config)
      .def("with_tower", with_tower)
      .def_ro("config", &ResolvedModel::config_text)
      .def_ro("user_recipe", &ResolvedModel::user_recipe)
      .def_prop_ro("family", [](const ResolvedModel& self) { return self.model.recipe().name; })
      .def("hidden_choices", [](const ResolvedModel& self) { return self.model.hidden_choices(); })
      .def("arguments", [](const ResolvedModel& self) { return self.model.arguments(); })
      .def("inexact", [](const ResolvedModel& self) { return self.model.inexact(); });
  module.def("model_files", [](const Checkpoint& checkpoint) { return contents_of(checkpoint.files); });
  module.def("is_of_tokenizer", is_of_tokenizer);
  module.def("original_record", original_record);
  module.def("tokenizer_files", [](const std::string& folder) {
    return contents_of(interruptibly([&] { return tokenizer_files(find_model_files(locate(folder))); }));
  });
  module.def("sum_terms", terms_of);
}

}  // namespace tensorferry::python
