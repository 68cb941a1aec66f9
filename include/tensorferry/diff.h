// Compares two checkpoints value by value, across formats and layer layouts.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensorferry/options.h"

namespace tensorferry {

struct DiffOptions {
  // If neither tolerance is given, dtypes and bits must be the same. If either is, |a - b| <= atol + rtol |b|
  // must hold, and a NaN equals a NaN.
  std::optional<double> atol;
  std::optional<double> rtol;
  Selection selection;  // applies to each Orbax side; if one is a run, a lone step opposite is taken as it is
  ModelOptions model;
  Resources resources;
};

struct Difference {
  std::string name;
  std::string reason;       // `values`, or how the shapes, dtypes or leaves differ
  std::int64_t values = 0;  // how many values differ
  std::int64_t total = 0;
  double max_abs = 0;  // infinite where a NaN meets a number
  double max_rel = 0;
  // These two are set if the values were compared. Where a NaN or an Inf differs, they are NaN.
  std::optional<double> rel_l2;  // the L2 norm of a - b, over that of b
  std::optional<double> cosine;
};

// Compares all weights of one layer of the decoder as one vector.
struct LayerDifference {
  std::int64_t layer = 0;
  double rel_l2 = 0;
  double cosine = 1;
};

struct DiffReport {
  bool equal = false;
  std::string a;  // the items, model folders or files that were read
  std::string b;
  std::int64_t compared = 0;  // leaves that both have
  double max_abs = 0;         // the largest difference in those leaves, within the tolerance or not
  std::vector<std::string> only_in_a;
  std::vector<std::string> only_in_b;
  std::vector<Difference> differing;  // sorted with the largest difference first
  std::vector<std::string> notes;
  std::vector<LayerDifference> layers;
};

// Throws Error if the two could not be compared.
DiffReport diff(const std::string& a, const std::string& b, const DiffOptions& options = {});

std::string to_json(const DiffReport& report);

}  // namespace tensorferry
