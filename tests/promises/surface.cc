// Uses every public name, with its type and its place in its struct, and prints each report as JSON.
#include <tensorferry/tensorferry.h>

#include <iostream>
#include <type_traits>

using namespace tensorferry;

template <class Report, class... Arguments>
void print(Report (*operation)(const Arguments&...), const Report& report) {
  if (operation != nullptr) std::cout << to_json(report) << '\n';
}

static_assert(std::is_base_of_v<std::runtime_error, Error>);
static_assert(Error::Kind::kInvalid < Error::Kind::kMismatch && Error::Kind::kDamaged < Error::Kind::kIo &&
              Error::Kind::kIo < Error::Kind::kCancelled);
static_assert(Target::kMaxText < Target::kHuggingFace && Target::kOrbax < Target::kSafetensors &&
              Target::kSafetensors < Target::kPeft);
static_assert(Compression::kNone < Compression::kZstd && Compression::kZstd < Compression::kPlanes);

// Braces refuse a conversion that narrows, so no field may become smaller than these.
std::int64_t many = 5'000'000'000;
double half = 0.5;

void fill_options() {
  static const std::atomic<bool> cancel = false;
  const Selection selection{.step = many, .item = "items"};
  const ModelOptions model{.config = "config.json", .model = "qwen3-4b", .recipe = "mine.yaml"};
  const AdapterOptions adapter{.path = "lora", .alpha = half, .quantize = "nf4:64"};
  const Resources resources{.memory = many,
                            .threads = 2,
                            .scratch = "tmp",
                            .progress = [](std::int64_t, std::int64_t) {},
                            .cancel = &cancel};
  const OrbaxOptions orbax{.compression = Compression::kZstd, .zarr = 2, .ocdbt = false};

  (void)InspectOptions{.digest = true, .selection = selection, .model = model, .resources = resources};
  (void)ConvertOptions{.to = Target::kOrbax,
                       .layout = Layout::kUnscanned,
                       .dtype = "float16",
                       .params_only = true,
                       .multimodal = true,
                       .dry_run = true,
                       .overwrite = true,
                       .resume = true,
                       .orbax = orbax,
                       .adapter = adapter,
                       .selection = selection,
                       .model = model,
                       .resources = resources};
  (void)CheckOptions{.against = "b",
                     .layout = Layout::kScanned,
                     .selection = selection,
                     .model = model,
                     .resources = resources};
  (void)DiffOptions{
      .atol = half, .rtol = half, .selection = selection, .model = model, .resources = resources};
  (void)VerifyOptions{.logits = "l",
                      .against = "b",
                      .ids = {many},
                      .atol = half,
                      .max_kl = half,
                      .plot = "p.svg",
                      .adapter = adapter,
                      .selection = selection,
                      .model = model,
                      .resources = resources};
  (void)GenerateOptions{.ids = {many},
                        .max_tokens = many,
                        .on_token = [](std::int64_t) {},
                        .adapter = adapter,
                        .selection = selection,
                        .model = model,
                        .resources = resources};
}

int main() {
  fill_options();
  const Difference difference{.name = "w",
                              .reason = "values",
                              .values = 1,
                              .total = many,
                              .max_abs = half,
                              .max_rel = 2,
                              .rel_l2 = half,
                              .cosine = half};
  const Statistics stats{.rms = half, .max_abs = 2, .zeros = many, .nan = 3, .inf = 4, .values = many};
  const TensorInfo tensor{.name = "a/w",
                          .path = {"a", "w"},
                          .dtype = "uint32",
                          .shape = {many, 2},
                          .sha256 = "ab",
                          .random_key = "threefry2x32",
                          .stats = stats,
                          .layers = {{stats, 1}}};
  const AdapterInfo adapter{.form = "peft",
                            .rank = 4,
                            .alpha = half,
                            .targets = {"q_proj"},
                            .quantize = "nf4",
                            .base = "b",
                            .with_base = true};

  print<InspectReport, std::string, InspectOptions>(
      inspect, {.path = "a",
                .format = "orbax",
                .step = 1,
                .item = "items",
                .family = "qwen3",
                .layout = Layout::kScanned,
                .adapter = adapter,
                .parameters = many,
                .bytes = 2,
                .tensors = {tensor},
                .other = {OtherLeaf{.name = "s", .path = {"s"}, .kind = "string", .value = "v"}},
                .notes = {"n"},
                .layers = {{stats, 1}}});
  print<ConvertReport, std::string, std::string, ConvertOptions>(
      convert, {.source = "a",
                .destination = "b",
                .to = Target::kHuggingFace,
                .layout = Layout::kUnscanned,
                .family = "qwen3",
                .dry_run = true,
                .tensors = 1,
                .bytes = many,
                .memory_bytes = 2,
                .scratch_bytes = 3,
                .seconds = half,
                .detours = {Detour{.name = "w", .passes = 1.5, .via_scratch = true}},
                .rounded = {Rounded{.name = "w", .values = 2, .overflowed = 1, .total = many}},
                .left_out = {LeftOut{.name = "step", .reason = "r"}},
                .notes = {"n"},
                .warnings = {"w"},
                .maxtext_args = {"k=v"},
                .files = {"config.json"},
                .dtype = "bfloat16",
                .averaged = {many}});
  const std::vector<std::int64_t> sizes{2, 3};
  print<CheckReport, std::string, CheckOptions>(
      check, {.ok = true,
              .path = "a",
              .tensors = 1,
              .bytes = many,
              .damaged = {Damage{.name = "w", .problem = "p"}},
              .non_finite = {NonFinite{.name = "w", .nan = 2, .inf = 3}},
              .diagnosis = "d",
              .fix = "f",
              .missing = {Misfit{.name = "m", .shape = {}, .expected = sizes}},
              .surplus = {Misfit{.name = "s", .shape = sizes, .expected = {}}},
              .misshapen = {Misfit{.name = "w", .shape = sizes, .expected = sizes}},
              .notes = {"n"}});
  print<DiffReport, std::string, std::string, DiffOptions>(
      diff, {.equal = true,
             .a = "a",
             .b = "b",
             .compared = many,
             .max_abs = half,
             .only_in_a = {"x"},
             .only_in_b = {"y"},
             .differing = {difference},
             .notes = {"n"},
             .layers = {{.layer = 1, .rel_l2 = half, .cosine = half}}});
  print<VerifyReport, std::string, VerifyOptions>(
      verify, {.ok = true,
               .path = "a",
               .reference = "b",
               .family = "qwen3",
               .tokens = 64,
               .precision = "float32",
               .rounding = "r",
               .max_abs = 1,
               .max_kl = 2,
               .top1 = 0.25,
               .top5 = half,
               .abs_limit = 3,
               .kl_limit = 4,
               .max_abs_by_token = {half},
               .blocks = {BlockError{.layer = 0, .block = "mlp", .error = 5, .limit = 6}},
               .first_bad_layer = 7,
               .first_bad_block = "mlp",
               .differing = {difference},
               .seconds = 8,
               .notes = {"n"}});
  print<GenerateReport, std::string, GenerateOptions>(generate, {.path = "a",
                                                                 .family = "qwen3",
                                                                 .ids = {many},
                                                                 .stopped = true,
                                                                 .tokens_per_second = 2,
                                                                 .seconds = half,
                                                                 .notes = {"n"}});
  print<std::vector<RecipeInfo>>(list_recipes,
                                 {{.name = "qwen3", .summary = "s", .model_types = {"t"}, .models = {"m"}}});
  const StepInfo step{.step = many,
                      .path = "a/1",
                      .finished = true,
                      .items = {"items"},
                      .bytes = many,
                      .time = half,
                      .metrics = R"({"loss":2})",
                      .metadata = "{}"};
  print<StepsReport, std::string, Resources>(steps, {.path = "a", .steps = {step}, .notes = {"n"}});

  try {
    return static_cast<int>(recipe_text("no such family").size());
  } catch (const Error& error) {
    return error.kind() == Error::Kind::kInvalid ? 0 : 1;
  }
}
