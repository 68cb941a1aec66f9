#include "cli/render.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "cli/chart.h"
#include "cli/screen.h"
#include "cli/table.h"
#include "core/lists.h"
#include "core/names.h"
#include "core/text.h"
#include "match/fold.h"
#include "recipe/libraries.h"

namespace tensorferry::cli {
namespace {

constexpr std::size_t kMostLines = 20;

std::string list_of(const std::vector<std::string>& names, std::size_t most) {
  Table table;
  for (const std::string& name : names) table.add(name, {});
  return table.folded(most);
}

std::string model_of(const std::string& family, const std::optional<Layout>& layout) {
  return (family.empty() ? "" : ", " + printable(family)) +
         (layout ? fmt::format(", {}", name_of(*layout)) : "");
}

std::string adapter_of(const std::optional<AdapterInfo>& adapter) {
  if (!adapter) return "";
  std::string text = fmt::format(
      "{} LoRA adapter in {} form: rank {}, alpha {}, on {}", adapter->with_base ? "a model with a" : "a",
      adapter->form == "peft"      ? "PEFT's"
      : adapter->form == "maxtext" ? "MaxText's"
                                   : library_named(adapter->form).title + "'s",
      adapter->rank, adapter->alpha ? fmt::to_string(*adapter->alpha) : "not recorded",
      listed(adapter->targets, 12));
  if (!adapter->base.empty()) text += "; its base is " + printable(adapter->base);
  if (!adapter->quantize.empty() && adapter->quantize != "none")
    text += "; QLoRA with " + printable(adapter->quantize);
  return text + "\n";
}

std::string detours_of(const ConvertReport& report) {
  Table table;
  for (const Detour& detour : report.detours) {
    table.add(detour.name, detour.via_scratch ? "in two passes, through the scratch folder"
                                              : fmt::format("read {:.1f} times over", detour.passes));
  }
  if (report.detours.empty() && report.dry_run) {
    return report.scheme == "NVFP4A16" ? "each weight is read twice, first for its global scale\n"
                                       : "every tensor is read once and rearranged in memory\n";
  }
  if (report.detours.empty()) return "";
  return "too large to rearrange in memory at once (more --memory is faster):\n" + table.folded(kMostLines);
}

std::string rounding_of(const ConvertReport& report) {
  Table table;
  Rounded all;
  for (const Rounded& tensor : report.rounded) {
    table.add(tensor.name, {});
    all.values += tensor.values;
    all.overflowed += tensor.overflowed;
    all.total += tensor.total;
  }
  if (all.values == 0) return {};
  return fmt::format(
      "rounded: {} of {} in {} cannot come back exactly{}\n{}", fmt::group_digits(all.values),
      counted(all.total, "value"), counted(std::ssize(report.rounded), "tensor"),
      all.overflowed > 0 ? fmt::format(", and {} became infinite", fmt::group_digits(all.overflowed)) : "",
      table.folded(5));
}

std::string errors_of(const ConvertReport& report) {
  if (report.scheme.empty()) return {};
  if (report.largest_errors.empty()) return fmt::format("scheme: {}\n", report.scheme);
  Table table;
  for (std::size_t i = 0; i < std::min<std::size_t>(report.largest_errors.size(), 3); ++i) {
    const QuantizedWeight& weight = report.largest_errors[i];
    table.add(weight.name, fmt::format("{:.2f}%", 100 * weight.relative_error));
  }
  return fmt::format("scheme: {}, with the largest relative errors in\n{}", report.scheme,
                     table.plain(kMostLines));
}

std::string left_out_of(const ConvertReport& report) {
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const LeftOut& leaf : report.left_out) by_reason[leaf.reason].push_back(leaf.name);
  std::string text;
  for (const auto& [reason, names] : by_reason)
    text += fmt::format(
        "left out ({}): {}: {}\n", names.size(), reason,
        listed(mapped(fold_names(names, std::vector<std::string>(names.size())), &Fold::name), 3));
  return text;
}

std::string only_in(const std::vector<std::string>& names, const std::string& path) {
  if (names.empty()) return {};
  return fmt::format("only in {} ({}):\n{}", printable(path), names.size(), list_of(names, kMostLines));
}

std::string statistics_of(const Statistics& stats) {
  std::string text = fmt::format("rms {:<9.3g} max {:<9.3g} {} zeros", stats.rms, stats.max_abs,
                                 fmt::group_digits(stats.zeros));
  if (stats.nan > 0) text += fmt::format(", {} NaN", fmt::group_digits(stats.nan));
  if (stats.inf > 0) text += fmt::format(", {} Inf", fmt::group_digits(stats.inf));
  return text;
}

// A scanned tensor takes one line, and another for each of its layers.
std::string statistics_table(const InspectReport& report) {
  Table table;
  std::size_t lines = 0;
  for (const TensorInfo& tensor : report.tensors) {
    if (!tensor.stats) continue;
    table.add(tensor.name, statistics_of(*tensor.stats));
    for (const LayerStatistics& layer : tensor.layers)
      table.add(fmt::format("{} in layer {}", tensor.name, layer.layer), statistics_of(layer));
    lines += 1 + tensor.layers.size();
  }
  if (lines == 0) return "";
  const auto bar = [](const LayerStatistics& layer) {
    return ChartBar{layer.layer, layer.nan + layer.inf > 0 ? NAN : layer.rms};
  };
  return "\n" + table.plain(lines) + bar_chart("rms by layer", mapped(report.layers, bar));
}

std::string layer_charts(const std::vector<LayerDifference>& layers) {
  if (layers.empty()) return "";
  const auto size = [](const LayerDifference& layer) {
    return std::isnan(layer.rel_l2) ? HUGE_VAL : layer.rel_l2;
  };
  const LayerDifference furthest = std::ranges::max(layers, {}, size);
  if (furthest.rel_l2 == 0) return "";
  const auto distance = [](const LayerDifference& layer) { return ChartBar{layer.layer, layer.rel_l2}; };
  const auto angle = [](const LayerDifference& layer) { return ChartBar{layer.layer, 1 - layer.cosine}; };
  return bar_chart("relative L2 by layer", mapped(layers, distance)) +
         bar_chart("1 - cosine by layer", mapped(layers, angle)) +
         (std::isnan(furthest.rel_l2)
              ? fmt::format("layer {} is the first that differs in NaN or Inf\n", furthest.layer)
              : fmt::format("layer {} differs most: relative L2 {:.3g}, cosine {:.6g}\n", furthest.layer,
                            furthest.rel_l2, furthest.cosine));
}

}  // namespace

std::string render(const InspectReport& report) {
  std::string text = fmt::format("{}: {}", printable(report.path), report.format);
  if (report.step) text += fmt::format(", step {}", *report.step);
  if (!report.item.empty()) text += ", item " + printable(report.item);
  text += fmt::format("{}\n{}{}, {}, {}\n\n", model_of(report.family, report.layout),
                      adapter_of(report.adapter), counted(std::ssize(report.tensors), "tensor"),
                      counted(report.parameters, "value"), format_bytes(report.bytes));
  Table table;
  for (const TensorInfo& tensor : report.tensors) {
    const std::string digest = tensor.sha256.empty() ? "" : tensor.sha256 + "  ";
    const std::string key = tensor.random_key.empty() ? "" : " key<" + printable(tensor.random_key) + ">";
    table.add(tensor.name,
              fmt::format("{}{}[{}]{}", digest, tensor.dtype, fmt::join(tensor.shape, ", "), key));
  }
  for (const OtherLeaf& leaf : report.other) {
    table.add(leaf.name, leaf.kind == "string" ? fmt::format("\"{}\"", printable(leaf.value.substr(0, 200)))
                                               : leaf.kind);
  }
  return text + table.folded(report.tensors.size() + report.other.size()) + statistics_table(report);
}

std::string render(const ConvertReport& report) {
  std::string text =
      fmt::format("{} {} to {} ({}{})\n{}, {}{}", report.dry_run ? "would convert" : "converted",
                  printable(report.source), printable(report.destination), name_of(report.to, report.library),
                  model_of(report.family, report.layout), counted(report.tensors, "tensor"),
                  report.dtype.empty() ? "" : report.dtype + ", ", format_bytes(report.bytes));
  if (report.dry_run) {
    text += fmt::format("\nneeds {} of memory for buffers, {} of disk and {} of scratch space\n",
                        format_bytes(report.memory_bytes), format_bytes(report.bytes),
                        format_bytes(report.scratch_bytes));
  } else {
    text += fmt::format(" in {:.2f} s\n", report.seconds);
  }
  if (!report.averaged.empty())
    text += fmt::format("the mean of the steps {}\n", fmt::join(report.averaged, ", "));
  if (!report.files.empty()) text += "model files: " + listed(report.files, report.files.size()) + "\n";
  text += detours_of(report) + left_out_of(report) + rounding_of(report) + errors_of(report);
  for (const std::string& warning : report.warnings) text += fmt::format("warning: {}\n", warning);
  return text;
}

std::string render_arguments(const ConvertReport& report) {
  if (report.maxtext_args.empty()) return "";
  const auto words =
      mapped(report.maxtext_args, [](const auto& each) { return printable(shell_word(each)); });
  const bool needs_launcher = std::ranges::any_of(words, [](const std::string& word) {
    return fits(word, "tensorferry.*") || fits(word, "'tensorferry.*");
  });
  return std::string(needs_launcher ? "\nStock MaxText lacks a part of this model, and rejects the arguments "
                                      "that begin with `tensorferry.`.\nRun it through the launcher: python "
                                      "-m tensorferry.maxtext MODULE ARGUMENTS\n"
                                    : "") +
         "\nMaxText's arguments:\n" + wrapped(words, "  ", 2, page_columns(), " \\");
}

std::string render(const CheckReport& report) {
  const std::string subject = printable(report.path);
  if (report.ok && report.bytes == 0)
    return fmt::format("{}: ok, {}\n", subject, counted(report.tensors, "tensor"));
  if (report.ok)
    return fmt::format("{}: ok, read {} in {}\n", subject, format_bytes(report.bytes),
                       counted(report.tensors, "tensor"));
  std::string text;
  std::map<std::string, std::vector<std::string>> by_problem;
  for (const Damage& damage : report.damaged) by_problem[damage.problem].push_back(damage.name);
  std::size_t shown = 0;
  for (const auto& [problem, names] : by_problem) {
    if (shown++ == kMostLines) break;
    // One likely cause is enough where it would be repeated for many tensors.
    text += names.front().empty() ? fmt::format("damaged: {}\n", problem)
                                  : fmt::format("damaged: {}\n{}", problem.substr(0, problem.find('\n')),
                                                list_of(names, kMostLines));
  }
  if (const auto named = std::ssize(report.damaged) - std::ranges::count(report.damaged, "", &Damage::name))
    text += fmt::format("{}: {} of {} damaged\n", subject, named, counted(report.tensors, "tensor"));
  Table table;
  for (const NonFinite& tensor : report.non_finite)
    table.add(tensor.name, fmt::format("{} NaN, {} Inf", tensor.nan, tensor.inf));
  if (!report.non_finite.empty()) {
    text += fmt::format("{}: NaN or Inf in {}\n{}", subject, counted(std::ssize(report.non_finite), "tensor"),
                        table.plain(kMostLines));
  }
  if (!report.diagnosis.empty()) text += report.diagnosis + "\n";
  if (!report.fix.empty()) text += fmt::format("\nfix:\n  {}\n", report.fix);
  return text;
}

std::string render(const DiffReport& report) {
  const std::string pair = fmt::format("{} and {}", printable(report.a), printable(report.b));
  if (report.equal) {
    return fmt::format("{} are equal in all {}{}\n", pair, counted(report.compared, "tensor"),
                       report.max_abs > 0
                           ? fmt::format(", within the tolerance (largest difference {:.3g})", report.max_abs)
                           : "");
  }
  Table table;
  for (const Difference& tensor : report.differing) {
    std::vector<std::string> parts;
    if (tensor.reason != "values") parts.push_back(tensor.reason);
    if (tensor.values > 0) {
      parts.push_back(fmt::format("{} of {}, max abs {:.3g}, max rel {:.3g}, rel L2 {:.3g}, cosine {:.6g}",
                                  fmt::group_digits(tensor.values), counted(tensor.total, "value"),
                                  tensor.max_abs, tensor.max_rel, tensor.rel_l2.value_or(NAN),
                                  tensor.cosine.value_or(NAN)));
    }
    table.add(tensor.name, fmt::to_string(fmt::join(parts, "; ")));
  }
  return fmt::format("{} differ: {} of the {} that both have\n{}{}{}{}", pair, report.differing.size(),
                     counted(report.compared, "tensor"), table.plain(kMostLines),
                     only_in(report.only_in_a, report.a), only_in(report.only_in_b, report.b),
                     layer_charts(report.layers));
}

std::string render(const std::vector<RecipeInfo>& recipes) {
  std::string text;
  for (const RecipeInfo& recipe : recipes) {
    text += fmt::format("{}: {}\n{}", recipe.name, recipe.summary,
                        recipe.models.empty() ? "" : wrapped(recipe.models, "  ", 2, page_columns()));
  }
  return text + "\n--model takes the indented names. `tensorferry recipes NAME` prints a recipe.\n";
}

}  // namespace tensorferry::cli
