#include "format/flat_array.h"

#include "format/stream.h"
#include "view/views.h"

namespace tensorferry {
namespace {

class FlatArray final : public Source {
 public:
  FlatArray(std::string name, DType dtype, const Grid& slabs, Extent bytes, std::vector<std::uint32_t> crcs)
      : Source(std::move(name), dtype, slabs, crcs.empty() ? Access::kRandom : Access::kChecksummed),
        bytes_(std::move(bytes)),
        crcs_(std::move(crcs)) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override {
    if (crcs_.empty()) return plain_reader(bytes_.file->open(), bytes_.offset);
    const Extent slab = slab_of(chunk);
    return stream_reader(file_stream(slab.file->open(), slab.offset, slab.length, crcs_[chunk]), slab.length,
                         slab.file->location());
  }

  void locate(std::int64_t chunk, std::int64_t offset, std::int64_t length,
              std::vector<Extent>& out) const override {
    if (is_remote())
      out.push_back(crcs_.empty() ? Extent{bytes_.file, bytes_.offset + offset, length} : slab_of(chunk));
  }

  [[nodiscard]] bool is_remote() const override { return bytes_.file->is_remote(); }

 private:
  [[nodiscard]] Extent slab_of(std::int64_t chunk) const {
    const Box slab = grid().box(chunk);
    return {bytes_.file, bytes_.offset + dot(slab.origin, strides_of(grid().shape, size_of(dtype()))),
            volume(slab.shape) * size_of(dtype())};
  }

  Extent bytes_;
  std::vector<std::uint32_t> crcs_;
};

}  // namespace

Tensor flat_array(std::string name, DType dtype, const Shape& shape, Extent bytes) {
  return flat_array(std::move(name), dtype, one_cell(shape), std::move(bytes), {});
}

Tensor flat_array(std::string name, DType dtype, const Grid& slabs, Extent bytes,
                  std::vector<std::uint32_t> crcs) {
  return stored(
      std::make_shared<FlatArray>(std::move(name), dtype, slabs, std::move(bytes), std::move(crcs)));
}

}  // namespace tensorferry
