#include "ops/convert/convert.h"

#include <set>

#include "core/stop.h"
#include "core/stopwatch.h"
#include "core/text.h"
#include "destination/destination.h"
#include "engine/run.h"
#include "format/any/open.h"
#include "format/orbax/writer.h"
#include "lora/adapter.h"
#include "ops/convert/live_tree.h"
#include "ops/convert/quantizing.h"
#include "weights/tokenizer_files.h"
#include "weights/vocabulary.h"

namespace tensorferry {
namespace {

// Returns the folder or file that --config reads.
Location config_in(const Location& named) {
  return !named.is_folder() || (named / kConfigFile).stat() ? named : open_checkpoint(named).location;
}

// What a conversion reads its tensors from. A tree in memory is either `checkpoint` or `live_adapter`.
struct Sources {
  Checkpoint checkpoint;
  std::optional<Input> stored;  // where `checkpoint` is, unless it is in memory
  const Checkpoint* live_adapter = nullptr;
  std::vector<Checkpoint> earlier_steps;
  std::optional<Input> base;  // the model without which the source or the output is of no use
};

std::optional<Input> recorded_base(const Checkpoint& adapter) {
  const auto base =
      probe([&] { return lora::open_recorded_base(adapter, lora::Adapter(adapter, {}).settings); });
  if (!base) return std::nullopt;
  return Input{"adapter's base", base->location, base->location, base->nested_shards};
}

bool needs_base(const Checkpoint& source, const ConvertOptions& options) {
  const lora::Content content = lora::content_of(source);
  return content != lora::Content::kNoAdapter &&
         (content != lora::Content::kFactorsAndBase || options.to == Target::kPeft);
}

void require_inputs_spared(const Conversion& conversion, const Sources& sources) {
  const ConvertOptions& options = conversion.options;
  std::vector<Input> inputs;
  if (sources.stored) inputs.push_back(*sources.stored);
  for (const Location& item : conversion.averaged.earlier_items) inputs.push_back({"source", item, item});
  if (const auto& adapter = conversion.converted.adapter; adapter && sources.live_adapter == nullptr) {
    inputs.push_back({"adapter", locate(options.adapter.path), adapter->location});
    if (const std::optional<Input> base = recorded_base(*adapter)) inputs.push_back(*base);
  }
  if (sources.base) inputs.push_back(*sources.base);
  if (const std::string& path = options.model.config; !path.empty())
    inputs.push_back({"config", locate(path), config_in(locate(path))});
  if (const std::string& path = options.model.recipe; !path.empty())
    inputs.push_back({"recipe", locate(path), locate(path)});
  if (const std::string& path = options.model.tokenizer; !path.empty())
    inputs.push_back({"tokenizer", locate(path), locate(path)});
  if (const auto& original = conversion.converted.original)
    inputs.push_back({"original model", original->location, original->location, original->nested_shards});
  for (const Input& input : inputs)
    require_spared(conversion.destination, is_orbax(conversion.converted.to), input);

  // The model's files may come from yet another place, such as the base that an adapter names.
  for (const auto& [name, file] : conversion.converted.files)
    require_file_spared(conversion.destination, file, "model's " + printable(name));
}

// What is at the destination may be the work of an attempt that was killed after its commit.
std::optional<Error> refusal_unless_finished(Destination& destination, const ConvertOptions& options) try {
  if (!options.dry_run) settle(destination);
  destination.replaced = files_to_replace(destination, {options.overwrite, "add --overwrite"});
  return std::nullopt;
} catch (const Error& error) {
  if (!options.resume || options.dry_run || error.kind() != Error::Kind::kInvalid) throw;
  return error;
}

void require_space(const Conversion& conversion, bool is_dispatched, ConvertReport& report) {
  const ConvertOptions& options = conversion.options;
  // The compressed size is not known beforehand, and this attempt reuses the space of an earlier one.
  const Location& place = conversion.destination.place;
  const Store::Traits traits = place.store->traits();
  const bool is_known = !traits.is_remote &&
                        orbax::compression_in(traits, options.orbax) == Compression::kNone &&
                        !Staging::find_earlier(conversion.destination);
  for (const std::string& lack : {lack_of_space(place, is_known ? report.bytes : 0, "the output"),
                                  lack_of_space(locate(options.resources.scratch),
                                                is_dispatched ? 0 : report.scratch_bytes, "--scratch")}) {
    if (lack.empty()) continue;
    if (!options.dry_run) throw Error(Error::Kind::kIo, lack);
    report.warnings.push_back(lack);
  }
}

void describe_files(const Converted& converted, ConvertReport& report) {
  const ModelFiles& files = converted.files;
  std::set<std::string> names;
  for (const auto& [name, file] : files) names.insert(name);
  if (converted.config) names.insert(kConfigFile);
  if (converted.generation_config) names.insert(kGenerationConfigFile);
  if (converted.to == Target::kPeft) names.insert(kAdapterConfigFile);
  report.files.assign(names.begin(), names.end());
  append(report.warnings, flaws_of(files));
  for (const RejectedFile& file : files.rejected) {
    if (!file.is_damage) report.warnings.push_back(file.message);
  }
  std::vector<std::string> unrelated = files.unrelated;
  std::erase_if(unrelated, [&](const std::string& name) { return names.contains(name); });
  if (!unrelated.empty())
    report.notes.push_back("not copied, since the model does not need them: " + listed(unrelated, 5));
}

void describe(const Conversion& conversion, const Plan& plan, ConvertReport& report) {
  const Converted& converted = conversion.converted;
  report.destination = conversion.output.tree.path;
  report.to = converted.to;
  if (converted.library != nullptr) report.library = converted.library->name;
  report.layout = converted.layout;
  report.family = converted.family;
  if (converted.original) report.original = converted.original->location.path;
  report.tensors = std::ssize(conversion.writer().tensors());
  report.bytes = plan.bytes;
  std::map<DType, std::int64_t> values;
  const safetensors::QuantizingWriter* quantizer = conversion.output.quantizer;
  for (std::size_t i = 0; const Tensor& tensor : conversion.writer().tensors()) {
    const bool is_quantized = quantizer != nullptr && quantizer->is_quantized(i++);
    values[is_quantized ? quantizer->scheme().code : tensor.dtype()] += volume(tensor.shape());
  }
  if (quantizer != nullptr) describe_stored(*quantizer, report);
  if (!values.empty())
    report.dtype =
        name_of(std::ranges::max_element(values, {}, [](const auto& each) { return each.second; })->first);
  report.memory_bytes = plan.memory_bytes() + conversion.averaged.memory_bytes;
  report.scratch_bytes = plan.scratch_bytes + conversion.averaged.scratch_bytes;
  report.detours = plan.detours;
  append(report.detours, conversion.averaged.detours);
  report.averaged = conversion.averaged.steps;
  report.left_out = converted.left_out;
  report.warnings = converted.warnings;
  if (conversion.output.files_prefix) {
    describe_files(converted, report);
    append(report.warnings, check_tokenizer(converted, conversion.options));
  }
  report.maxtext_args = loading_arguments(converted, conversion.output.tree);
}

ConvertReport convert_opened(Sources sources, const Location& destination, const ConvertOptions& options,
                             Cluster* cluster, const Journal::Pace& pace) {
  ConvertReport report{.source = sources.checkpoint.location.path,
                       .dry_run = options.dry_run,
                       .notes = std::exchange(sources.checkpoint.notes, {})};
  if (needs_base(sources.checkpoint, options)) sources.base = recorded_base(sources.checkpoint);
  Conversion conversion({std::move(sources.checkpoint), std::move(sources.earlier_steps)}, destination,
                        options, sources.live_adapter);
  conversion.can_resume = sources.stored && sources.live_adapter == nullptr;
  require_inputs_spared(conversion, sources);
  const std::optional<Error> refusal = refusal_unless_finished(conversion.destination, options);
  append(report.notes, conversion.converted.notes);
  append(report.notes, survey(conversion.writer().tensors()));
  Plan plan = make_plan(conversion.writer(), conversion.options.resources);
  describe(conversion, plan, report);
  if (refusal) {
    if (!is_finished(conversion)) throw Error(*refusal);
    report.notes.push_back(
        fmt::format("{} already holds these tensors, and is left as it is", destination.shown()));
  } else {
    require_space(conversion, cluster != nullptr, report);
    if (!options.dry_run) run_conversion(conversion, std::move(plan), cluster, pace, report);
  }
  return report;
}

}  // namespace

ConvertReport convert(const Location& source, const Location& destination, ConvertOptions options,
                      Cluster* cluster, const Journal::Pace& pace) {
  const StopScope stop(options.resources.cancel);
  const Stopwatch watch;
  settle_scheme(options);
  const std::string named_adapter = options.adapter.path;
  auto [checkpoint, earlier_steps] = open_source(source, options);
  const Input input{"source", options.adapter.path == named_adapter ? source : checkpoint.location,
                    checkpoint.location, checkpoint.nested_shards};
  ConvertReport report = convert_opened({std::move(checkpoint), input, nullptr, std::move(earlier_steps)},
                                        destination, options, cluster, pace);
  report.seconds = watch.seconds();
  return report;
}

std::string convert(LiveTree& source, const std::string& destination, ConvertOptions options) {
  const Stopwatch watch;
  source.require_agreement(destination, "the destination");
  options.resources = source.for_engine(options.resources);
  return source.run_in_first([&] {
    const StopScope stop(options.resources.cancel);
    settle_scheme(options);
    Sources sources{base_or_itself(source.checkpoint(), options)};
    sources.live_adapter = source.as_adapter_of(options);
    if (const Checkpoint& base = sources.checkpoint; sources.live_adapter != nullptr)
      sources.stored = Input{"base", base.location, base.location, base.nested_shards};
    ConvertReport report = convert_opened(std::move(sources), locate(destination), options, nullptr, {});
    report.seconds = watch.seconds();
    return to_json(report);
  });
}

ConvertReport convert(const std::string& source, const std::string& destination,
                      const ConvertOptions& options) {
  return convert(locate(source), locate(destination), options);
}

}  // namespace tensorferry
