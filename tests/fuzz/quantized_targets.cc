// A quantized model: its quantization_config, and the names, dtypes and shapes of its tensors.
#include "core/error.h"
#include "format/hf/kept_modules.h"
#include "format/hf/quantized.h"
#include "target.h"
#include "view/gather.h"
#include "view/views.h"
#include "weights/fp8_kernels.h"

namespace tensorferry::fuzz {
namespace {

constexpr std::int64_t kMostFuzzedBytes = 64 * kKiB;

// `entry` is [dtype, shape], or those and a list of the tensor's first bytes.
Tensor described_tensor(const Value& entry) {
  const Value::List& fields = entry.list();
  const std::optional<DType> dtype = fields.size() < 2 ? std::nullopt : find_dtype(fields[0].plain());
  if (!dtype) throw invalid("it is no tensor");
  Shape shape;
  for (const Value& size : fields[1].list())
    shape.push_back(std::max<std::int64_t>(size.integer().value_or(0), 0));
  const std::int64_t size = checked_bytes(*dtype, shape);
  if (size > kMostFuzzedBytes) return zeros(*dtype, shape);
  std::vector<std::byte> bytes(size);
  const Value::List& first = (fields.size() > 2 ? fields[2] : fields[0]).list();
  for (std::size_t i = 0; i < bytes.size(); ++i)
    bytes[i] = static_cast<std::byte>(i < first.size() ? first[i].integer().value_or(0)
                                      : first.empty()  ? 37 * i
                                                       : 0);
  return literal(*dtype, shape, bytes);
}

// A box that starts and ends inside groups and bytes must have the values that the whole has there.
void read_whole_and_in_part(const Tensor& tensor) {
  const std::int64_t count = volume(tensor.shape());
  if (count < 4 || tensor.bytes() > 32 * kMostFuzzedBytes) return;
  const std::vector<std::byte> all = read_tensor(tensor);
  const std::vector<std::byte> part = read_tensor(slice(reshape(tensor, {count}), 0, 3, count - 1));
  ensure(std::equal(part.begin(), part.end(), all.begin() + 3 * size_of(tensor.dtype())));
}

const Target kQuantized("quantized", [](const std::string& bytes) {
  const Value model = parse_json(bytes);
  const Value tensors = model["tensors"];
  Tree tree;
  for (const auto& [name, entry] : tensors.map()) tree.push_back({parse_path(name), described_tensor(entry)});
  std::ignore =
      ignored_modules(modules_of(tree, [](const std::string& name) { return name.size() % 2 == 0; }));
  const std::optional<DType> dtype = find_dtype(model["dtype"].plain());
  model["maxtext"].is_true() ? dequantize_kernels(tree, dtype)
                             : dequantize_tree(tree, model["quantization_config"], dtype);
  for (const Leaf& leaf : tree) read_whole_and_in_part(leaf.tensor);
});

}  // namespace
}  // namespace tensorferry::fuzz
