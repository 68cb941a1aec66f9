#include "forward/weights.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "engine/fill.h"
#include "view/views.h"

namespace tensorferry {
namespace {

// A streamed model is split into at least this many loads, so that fetching and computing overlap.
constexpr std::int64_t kFewestLoads = 8;
constexpr std::int64_t kGoodLoad = 128 * kMiB;

}  // namespace

const SmallWeight* Weights::add_small(const std::string& name, const Tensor& tensor) {
  return &small_.emplace_back(SmallWeight{{{{name}}, cast(tensor, DType::kFloat32)}});
}

Matrix* Weights::add_matrix(const std::string& name, const Tensor& weights, const Tensor& bias) {
  Matrix& matrix = matrices_.emplace_back(name, weights, bias);
  matrix_bytes_ += matrix.panels.tensor.bytes();
  return &matrix;
}

std::int64_t Weights::widest(const Matrix* head) const {
  std::int64_t widest = 0;
  for (const Matrix& matrix : matrices_)
    widest = std::max({widest, matrix.inputs, &matrix == head ? 0 : matrix.outputs});
  return widest;
}

void Weights::prepare(std::int64_t memory, bool keeps, const Resources& resources) {
  resources_ = resources;
  std::vector<Request> requests;
  for (SmallWeight& weight : small_) {
    const Tensor& tensor = weight.leaf.tensor;
    weight.values.resize(volume(tensor.shape()));
    requests.push_back(
        {&weight.leaf, whole(tensor.shape()), std::as_writable_bytes(std::span(weight.values))});
    memory -= tensor.bytes();
  }
  fill(requests, resources_);

  // If some matrices are resident, the others stream through small loads, or no memory would be left for
  // them.
  const std::int64_t all = matrix_bytes_ + routed_bytes_;
  const std::int64_t loads = routed_bytes_ > 0 ? 4 : 2;
  std::int64_t load = std::min(memory / loads, std::max(matrix_bytes_ / kFewestLoads, kGoodLoad));
  if (keeps) load = all + 16 * kMiB <= memory ? 0 : std::min(load, memory / loads / 2);
  load = std::max<std::int64_t>(load, 0);
  if (keeps) free_ = kept_.emplace(std::max<std::int64_t>(memory - loads * load, 0)).all();
  if (routed_bytes_ > 0) routed_prefetcher_.emplace(load, resources_);

  auto matrices = mapped(matrices_, [](Matrix& matrix) { return &matrix; });
  prefetcher_.emplace(load, resources_).schedule(keep(matrices));
}

std::vector<Matrix*> Weights::keep(std::span<Matrix* const> matrices) {
  std::vector<Matrix*> others;
  std::vector<Request> requests;
  for (Matrix* matrix : matrices) {
    if (matrix->kept != nullptr) continue;
    const Tensor& panels = matrix->panels.tensor;
    if (panels.bytes() > std::ssize(free_)) {
      others.push_back(matrix);
      continue;
    }
    matrix->kept = free_.data();
    requests.push_back({&matrix->panels, whole(panels.shape()), free_.first(panels.bytes())});
    free_ = free_.subspan(panels.bytes());
  }
  if (!requests.empty()) fill(requests, resources_);
  return others;
}

void Weights::choose(std::span<Matrix* const> matrices) { routed_prefetcher_->schedule(keep(matrices)); }

Rows Weights::look_up(const Leaf& table, std::span<const std::int64_t> ids) const {
  Rows rows{std::ssize(ids), table.tensor.shape()[1]};
  std::vector<Request> requests;
  for (std::int64_t row = 0; row < rows.count; ++row) {
    if (ids[row] >= table.tensor.shape()[0])
      throw invalid("{} has no row for the token {}", printable(table.path), ids[row]);
    requests.push_back({&table, {{ids[row], 0}, {1, rows.width}}, std::as_writable_bytes(rows[row])});
  }
  fill(requests, resources_);
  return rows;
}

void Weights::read(const Matrix& matrix, std::int64_t first, std::int64_t last, const PanelVisitor& visit) {
  if (matrix.kept == nullptr) return matrix.prefetcher->read(matrix, first, last, visit);
  visit(matrix.kept + first * matrix.panel_bytes(), first, last);
}

}  // namespace tensorferry
