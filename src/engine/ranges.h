// Joins the pieces that a sequence of reads needs into ranges, each of which is one request.
//
// A range arrives from front to back, in blocks. A block takes memory from when it is due until its last read
// is over. It is due with the first read that needs it, or that needs a later block of its range.
#pragma once
#include <cstdint>
#include <span>
#include <vector>

namespace tensorferry {

// A byte range of a remote file that one read needs.
struct ReadRange {
  std::uint32_t file;
  std::uint32_t read;
  std::int64_t offset;
  std::int64_t length;

  [[nodiscard]] std::int64_t end() const { return offset + length; }
};

// Returns whether it pays to read through the gap between two pieces, of which `next` does not start earlier.
// The gaps that pass add at most a thirty-second to the bytes, apart from padding to a page.
[[nodiscard]] bool are_neighbors(const ReadRange& piece, const ReadRange& next);

// The distances here are the bytes that the reads in between need.
struct Joining {
  std::int64_t range_bytes = 0;      // a longer range is cut into parts of about this length
  std::int64_t join_distance = 0;    // neighbors whose reads are further apart do not share a request
  std::int64_t retain_distance = 0;  // bytes whose reads are further apart are downloaded again
  bool is_streamed = false;  // the pieces are those of one read, which frees each block as it passes it
};

struct Ranges {
  struct Range {
    std::uint32_t file;
    std::uint32_t first_block;
    std::uint32_t end_block;
  };

  struct Block {
    std::int64_t offset;
    std::int64_t length;
    std::uint32_t turn = 0;  // its place in the order in which the blocks are due
  };

  // The part of a block that one read needs.
  struct Use {
    ReadRange piece;
    std::uint32_t block;
  };

  std::vector<Range> ranges;
  std::vector<Block> blocks;
  std::vector<Use> uses;  // sorted by read, and then in the order of that read's pieces
  std::int64_t peak = 0;  // the most blocks that take memory at once, if the reads run one after the other
};

// `pieces` are in the order of their reads. Those of one read do not overlap, and unless it is streamed they
// are sorted.
[[nodiscard]] Ranges join_pieces(std::span<const ReadRange> pieces, const Joining& joining,
                                 std::int64_t block_bytes);

}  // namespace tensorferry
