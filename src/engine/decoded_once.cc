#include "engine/decoded_once.h"

#include "engine/spill.h"
#include "view/gather.h"
#include "view/views.h"

namespace tensorferry {
namespace {

class DecodedOnce final : public Source {
 public:
  DecodedOnce(const Source& source, Tensor owner, std::string scratch)
      : Source(source.name(), source.dtype(), source.grid(), Access::kRandom),
        source_(source),
        owner_(std::move(owner)),
        scratch_(std::move(scratch)),
        chunks_(source.grid().size()) {}

  [[nodiscard]] std::unique_ptr<ChunkReader> open(std::int64_t chunk) const override {
    const auto window = std::make_unique_for_overwrite<std::array<std::byte, kWindowBytes>>();
    return chunks_[chunk].open({&source_, chunk}, scratch_, *window, [&] { return source_.open(chunk); });
  }
  [[nodiscard]] std::int64_t survey() const override { return source_.survey(); }

 private:
  const Source& source_;
  Tensor owner_;
  std::string scratch_;
  mutable std::vector<SpilledChunk> chunks_;
};

}  // namespace

Tensor decoded_once(const Tensor& array, const std::string& scratch) {
  return stored(std::make_shared<DecodedOnce>(source_of(array), array, scratch));
}

}  // namespace tensorferry
