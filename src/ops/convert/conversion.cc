#include "ops/convert/conversion.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <xxhash.h>

#include <algorithm>
#include <set>

#include "core/names.h"
#include "core/text.h"
#include "destination/destination.h"
#include "format/orbax/writer.h"
#include "format/peft/reader.h"
#include "format/safetensors/reader.h"
#include "store/any/locate.h"
#include "store/local_store.h"
#include "store/scratch.h"
#include "weights/scheme_plan.h"

namespace tensorferry {
namespace {

// The system's temporary folder is often small or in RAM, so scratch files go beside the output.
std::string scratch_for(const Location& destination, const std::string& given) {
  if (!given.empty() && !locate(given).is_folder())
    throw invalid("the scratch folder {} does not exist", printable(given));
  if (!given.empty() || destination.store != local_store()) return scratch_folder(given);
  const Location folder = destination.nearest_existing();
  return folder.is_folder() ? folder.path : folder.parent().path;
}

class Hash {
 public:
  template <class... Values>
  void add(const Values&... values) {
    (add_one(values), ...);
  }
  [[nodiscard]] std::string text() const { return fmt::format("{:016x}", state_); }

 private:
  void add_bytes(Bytes bytes) { state_ = XXH3_64bits_withSeed(bytes.data(), bytes.size(), state_); }
  void add_one(std::uint64_t number) { add_bytes(std::as_bytes(std::span(&number, 1))); }
  void add_one(std::string_view text) { add_bytes(std::as_bytes(std::span(text))); }
  void add_one(const Shape& shape) { add_bytes(std::as_bytes(std::span(shape.data(), shape.size()))); }

  std::uint64_t state_ = 0;
};

// A model folder may hold anything else too, even the output.
void add_files(const Location& folder, bool is_nested, const std::string& output, Hash& hash) {
  for (const Entry& entry : folder.list()) {
    if (entry.is_folder) {
      if (is_nested) add_files(folder / entry.name, is_nested, output, hash);
    } else if (is_nested || entry.name == kAdapterConfigFile ||
               (safetensors::is_weights_file(entry.name) && (folder / entry.name).path != output)) {
      hash.add(entry.name, entry.size, entry.version);
    }
  }
}

std::string stamp(const Location& checkpoint, bool is_nested, const Location& output) {
  Hash hash;
  if (const Entry entry = checkpoint.stat().value_or(Entry()); entry.is_folder) {
    add_files(checkpoint.resolved().snapshot(is_nested), is_nested, output.path, hash);
  } else {
    hash.add(entry.size, entry.version);
  }
  return hash.text();
}

std::string stamp(const Checkpoint& checkpoint, const Location& output) {
  return stamp(checkpoint.location, checkpoint.format == Checkpoint::Format::kOrbax, output);
}

// An adapter's settings may lie outside its location: beside its one file, or in the metadata of its step.
std::string stamp_of_settings(const Checkpoint& adapter) {
  Hash hash;
  hash.add(adapter.step_content.metadata);
  if (const std::optional<Location> config = lora::config_file(adapter)) hash.add(config->read(kGiB));
  return hash.text();
}

std::string stamp(const Converted& converted) {
  Hash hash;
  hash.add(converted.config.value_or(""));
  for (const auto& [key, value] : converted.provenance) hash.add(key, value);
  if (const auto config = converted.files.find(kConfigFile); config != converted.files.end())
    hash.add(config->second.read(kGiB));
  return hash.text();
}

std::string stamp(const Writer& writer) {
  Hash hash;
  for (std::size_t i = 0; i < writer.tensors().size(); ++i)
    hash.add(writer.names()[i], name_of(writer.tensors()[i].dtype()), writer.tensors()[i].shape());
  for (std::int64_t number = 0; number < writer.unit_count(); ++number) {
    for (const Segment& segment : writer.unit(number).segments)
      hash.add(number, segment.tensor, segment.box.origin, segment.layout, segment.offset);
  }
  return hash.text();
}

// These fingerprint entries are hashes, so errors do not show their values.
constexpr const char* kSourceFiles = "the source's files";
constexpr const char* kAdapterFiles = "the adapter's files";
constexpr const char* kOriginalFiles = "the files of the original model";
constexpr const char* kModel = "the config or the recipe";
constexpr const char* kUnits = "the output's tensors";

Destination::Kind kind_for(const Location& destination, const ConvertOptions& options) {
  const bool is_file = destination.path.ends_with(safetensors::kSuffix) && !is_orbax(options.to);
  return is_file ? Destination::Kind::kFile : Destination::Kind::kFolder;
}

}  // namespace

Conversion::Conversion(OpenedSource source, const Location& given, const ConvertOptions& options,
                       const Checkpoint* adapter)
    : destination(resolve_destination(given, kind_for(given, options))),
      options(options),
      source_(source.checkpoint.location),
      is_orbax_source_(source.checkpoint.format == Checkpoint::Format::kOrbax) {
  const bool is_file = destination.kind == Destination::Kind::kFile;
  if (is_file && !options.to) this->options.to = Target::kSafetensors;
  this->options.resources.scratch = scratch_for(destination.place, options.resources.scratch);
  const Location step_folder = source.checkpoint.step_folder;
  if (!options.average.empty())
    averaged = average_steps(std::move(source.earlier_steps), source.checkpoint, this->options);
  converted = translate_step(std::move(source.checkpoint), this->options, adapter);
  converted.add(averaged);
  if (!converted.item.empty()) source_ = step_folder;
  // The report keeps the user's spelling, unless that may lead through a folder that will not be there.
  const bool climbs = std::ranges::count(split(given.path, '/'), "..") > 0 && !given.stat();
  std::optional<SchemePlan> scheme;
  if (!options.scheme.empty())
    scheme = trying_to("quantize", source_, [&] { return plan_scheme(converted, options); });
  output =
      make_output(converted, climbs ? destination.place : given, is_file, options.orbax, std::move(scheme));
  if (converted.tree.empty()) throw invalid("{} holds nothing to convert", source_.shown());
}

Fingerprint Conversion::fingerprint() const {
  const auto flag = [](bool is_given) { return is_given ? "given" : ""; };
  const auto name = [](const auto& names, auto value) { return names.at(static_cast<std::size_t>(value)); };
  const AdapterOptions& adapter = options.adapter;
  const Compression compression =
      is_orbax(converted.to) ? orbax::compression_in(destination.place.store->traits(), options.orbax)
                             : Compression::kNone;
  Fingerprint all{
      {"tensorferry's version", TENSORFERRY_VERSION},
      {"the source", source_.resolved().path},
      {kSourceFiles, stamp(source_, is_orbax_source_, destination.place)},
      {"--to", name_of(converted.to, options.library)},
      {"--layout", converted.layout ? name(kLayoutNames, *converted.layout) : ""},
      {"--dtype", options.dtype},
      {"--scheme", options.scheme},
      {"--params-only", flag(options.params_only)},
      {"--multimodal", flag(options.multimodal)},
      {"--text-only", flag(options.text_only)},
      {kOriginalFiles, ""},
      {"--compress", name(kCompressionNames, compression)},
      {"--zarr", std::to_string(options.orbax.zarr)},
      {"--no-ocdbt", flag(!options.orbax.ocdbt)},
      {"--model", options.model.model},
      {"--allow nan", flag(options.model.allow.nan)},
      {"--lora-alpha", adapter.alpha ? fmt::to_string(*adapter.alpha) : ""},
      {"--quantize", adapter.quantize},
      {"--average", options.average},
      {"--vocab-size", options.vocab_size == 0 ? "" : std::to_string(options.vocab_size)},
      {"--drop", fmt::to_string(fmt::join(std::set(options.drop.begin(), options.drop.end()), " "))},
      {"--adapter", ""},
      {kAdapterFiles, ""},
      {kModel, stamp(converted)},
      {kUnits, stamp(writer())}};
  if (converted.original) all[kOriginalFiles] = stamp(*converted.original, destination.place);
  for (const Location& item : averaged.earlier_items)
    all[kSourceFiles] += stamp(item, true, destination.place);
  if (const auto& merged = converted.adapter) {
    all["--adapter"] = merged->location.resolved().path;
    all[kAdapterFiles] = stamp(*merged, destination.place) + stamp_of_settings(*merged);
  }
  return all;
}

std::string difference(const Fingerprint& before, const Fingerprint& now) {
  const auto value_in = [](const Fingerprint& all, const std::string& key) {
    const auto found = all.find(key);
    return found == all.end() || found->second.empty() ? "not given" : printable(found->second);
  };
  std::vector<std::string> changes;
  const std::array hashed{kSourceFiles, kAdapterFiles, kOriginalFiles, kModel, kUnits};
  for (const auto& [key, value] : now) {
    if (value_in(before, key) != value_in(now, key) && std::ranges::count(hashed, key) == 0)
      changes.push_back(fmt::format("{} was {} and is {}", key, value_in(before, key), value_in(now, key)));
  }
  // A hash changes with the plain entries and with the hashes before it, so only the first cause is reported.
  for (const char* key : hashed) {
    if (changes.empty() && value_in(before, key) != value_in(now, key))
      changes.push_back(fmt::format("there is a change in {}", key));
  }
  return fmt::to_string(fmt::join(changes, "; "));
}

}  // namespace tensorferry
