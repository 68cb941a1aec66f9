#include "python/buffers.h"

#include <nanobind/ndarray.h>
#include <sys/mman.h>
#include <unistd.h>

#include "engine/arena.h"

namespace tensorferry::python {
namespace {

// XLA takes a buffer over without a copy only if it starts on a cache line.
constexpr std::align_val_t kCacheLine{64};
// For a buffer of at least this many pages, rounding up to whole pages wastes little.
constexpr std::int64_t kLargeInPages = 16;

struct Pages {
  std::shared_ptr<Arena> arena;
  MutableBytes bytes;
};

nb::capsule owner_of_pages(Pages pages) {
  return {new Pages(std::move(pages)), [](void* pointer) noexcept {
            const std::unique_ptr<Pages> owned(static_cast<Pages*>(pointer));
            ::madvise(owned->bytes.data(), owned->bytes.size(), MADV_DONTNEED);
          }};
}

nb::capsule owner_of_small(std::byte* start) {
  return {start, [](void* pointer) noexcept { ::operator delete(pointer, kCacheLine); }};
}

}  // namespace

Buffers allocate_buffers(const std::vector<std::int64_t>& sizes) {
  const std::int64_t page = ::sysconf(_SC_PAGESIZE);
  const auto paged = [page](std::int64_t size) {
    return size < kLargeInPages * page ? 0 : (size + page - 1) / page * page;
  };
  std::int64_t total = 0;
  for (const std::int64_t size : sizes) total += paged(size);
  const auto arena = std::make_shared<Arena>(total);
  MutableBytes unused = arena->all();

  Buffers buffers;
  for (const std::int64_t size : sizes) {
    const MutableBytes pages = unused.first(paged(size));
    unused = unused.subspan(pages.size());
    std::byte* start =
        pages.empty() ? static_cast<std::byte*>(::operator new(size, kCacheLine)) : pages.data();
    const nb::capsule owner = pages.empty() ? owner_of_small(start) : owner_of_pages({arena, pages});
    buffers.bytes.emplace_back(start, size);
    buffers.views.append(
        nb::ndarray<nb::memview, std::uint8_t, nb::ndim<1>>(start, {static_cast<std::size_t>(size)}, owner));
  }
  return buffers;
}

}  // namespace tensorferry::python
