#include "ops/generate.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/stop.h"
#include "core/stopwatch.h"
#include "core/text.h"
#include "engine/budget.h"
#include "format/any/open.h"
#include "format/hf/config.h"
#include "forward/loaded_network.h"
#include "store/machine.h"
#include "weights/tokenizer_files.h"

namespace tensorferry {
namespace {

constexpr std::int64_t kMaxTokens = 1 << 24;
// A long prompt is prefilled in chunks of this many tokens, so that only the KV cache grows with its length.
constexpr std::int64_t kPromptPiece = 192;

// As in transformers, the generation config overrides the model's.
Value::List stop_tokens(const LoadedNetwork& loaded) {
  const auto file = loaded.files.find(kGenerationConfigFile);
  const Value generation = file == loaded.files.end() ? Value() : load_config(file->second);
  for (const Value& config : {generation, loaded.config, loaded.config["text_config"]}) {
    const Value stops = config["eos_token_id"];
    if (!stops.is_null()) return stops.integer() ? Value::List{stops} : stops.list();
  }
  return {};
}

// Extends the sequence by `ids`, which start at `position`. Returns the last token's hidden state.
Rows forward_tokens(Network& network, std::span<const std::int64_t> ids, std::int64_t position, Pass& pass) {
  Rows x;
  for (; !ids.empty(); ids = ids.subspan(x.count), position += x.count) {
    pass.positions.resize(std::min(std::ssize(ids), kPromptPiece));
    pass.near_ties.resize(pass.positions.size());
    std::iota(pass.positions.begin(), pass.positions.end(), position);
    for (std::size_t stage = 0; stage < network.stages().size(); ++stage)
      network.advance(stage, ids.first(pass.positions.size()), x, pass);
  }
  return {1, x.width, {x[x.count - 1].begin(), x[x.count - 1].end()}};
}

std::int64_t best_token(const LoadedNetwork& loaded, const Rows& state, Pass& pass) {
  const Network& network = *loaded.network;
  const Rows logits = network.logits(network.finish(state, pass), 0, network.vocabulary(), pass);
  if (logits.is_finite()) return std::ranges::max_element(logits.values) - logits.values.begin();
  throw advise(invalid("the logits of {} hold NaN or Inf", printable(loaded.path)), "a weight does",
               "find it with: tensorferry check " + printable(shell_word(loaded.path)));
}

}  // namespace

GenerateReport generate(const std::string& checkpoint, const GenerateOptions& options) {
  return generate(checkpoint, options, [&](const Location&, const ModelFiles&) { return options.ids; });
}

GenerateReport generate(const std::string& checkpoint, const GenerateOptions& options,
                        const TokenizePrompt& tokenize) {
  const StopScope stop(options.resources.cancel);
  const Stopwatch watch;
  if (options.max_tokens < 1 || options.max_tokens > kMaxTokens)
    throw invalid("--max-tokens is from 1 to {}, not {}", kMaxTokens, options.max_tokens);
  Resources resources = options.resources;
  resources.progress = {};
  // Without a budget the engine keeps its usual one, and the weights may take more.
  const std::int64_t memory = resources.memory > 0 ? network_memory(resources)
                                                   : std::max(network_memory(resources), usable_memory() / 4);
  Checkpoint opened = open_checkpoint(checkpoint, options.selection);
  const Location location = opened.location;
  const LoadedNetwork loaded =
      load_network(std::move(opened), options.model, options.adapter, resources, memory);
  const std::vector<std::int64_t> ids = tokenize(location, loaded.files);
  if (ids.empty()) throw invalid("the prompt has no tokens");
  const Value::List stops = stop_tokens(loaded);
  Network& network = *loaded.network;
  network.require_ids(ids);
  const std::int64_t prompt = std::ssize(ids);
  network.prepare({std::min(prompt, kPromptPiece), prompt + options.max_tokens}, memory, resources);

  GenerateReport report{.path = loaded.path, .family = loaded.family, .notes = loaded.notes};
  if (network.bytes() > memory) {
    report.notes.push_back(
        fmt::format("its {} of weights do not fit the budget, so most are read again for each token: more "
                    "--memory is faster",
                    format_bytes(network.bytes())));
  }
  ThreadPool pool(budget_of(resources).threads, resources.cancel);
  Pass pass(pool, {});
  Rows state = forward_tokens(network, ids, 0, pass);
  Stopwatch since_first;
  while (true) {
    const std::int64_t token = report.ids.emplace_back(best_token(loaded, state, pass));
    const std::int64_t count = std::ssize(report.ids);
    if (count == 1) since_first = {};
    if (count > 1) report.tokens_per_second = static_cast<double>(count - 1) / since_first.seconds();
    if (options.on_token) options.on_token(token);
    report.stopped = std::ranges::count(stops, Value(token)) > 0;
    if (report.stopped || count == options.max_tokens) break;
    state = forward_tokens(network, {&token, 1}, prompt + count - 1, pass);
  }
  report.seconds = watch.seconds();
  return report;
}

}  // namespace tensorferry
