// Writes a Hugging Face model as shards, and quantizes its weights on the way.
//
// Its tensors() are the weights as they come. A unit holds bands of them, and encode() turns each band into
// codes where it lies, and into scales. So the engine plans and reads the source once, as for any other
// output.
//
// A shard has a body and a tail. The body has the codes and the tensors that stay, and each unit is one part
// of it. The tail has the scales, to which a unit adds a little. A bucket takes no such small parts, so there
// a unit leaves its share of the tail in the attempt's journal, and finish() joins the shares.
#pragma once
#include "format/hf/weight_schemes.h"
#include "format/writer.h"

namespace tensorferry::safetensors {

class QuantizingWriter final : public Writer {
 public:
  // A tensor of the output.
  struct Stored {
    std::string name;
    DType dtype;
    Grid slabs;         // slab i is made from band i of its input
    std::size_t input;  // an index into tensors()
    std::size_t part;   // which of that input's outputs it is
    std::int64_t offset = 0;
  };

  // One slab of the output, and where it is in an encoded unit.
  struct Piece {
    const Stored* tensor;
    std::int64_t slab;
    std::int64_t offset;
    std::int64_t bytes;
  };

  QuantizingWriter(const Tree& tree, SchemePlan plan, const Store::Traits& traits);

  [[nodiscard]] Unit unit(std::int64_t number) const override;
  Bytes encode(std::int64_t number, MutableBytes buffer) override;
  void finish(Sidecar sidecar) override;

  [[nodiscard]] const WeightScheme& scheme() const { return *plan_.scheme; }
  [[nodiscard]] const std::deque<Stored>& stored() const { return stored_; }
  [[nodiscard]] bool is_quantized(std::size_t tensor) const { return inputs_[tensor].siblings.has_value(); }
  // Returns the slabs of an encoded unit: first those of the body, and then those of the tail.
  [[nodiscard]] std::vector<Piece> pieces_of(std::int64_t number) const;

  // Returns the tensors whose largest magnitude must be given before these units are encoded.
  [[nodiscard]] std::vector<std::size_t> unmeasured(std::span<const std::int64_t> units) const;
  void set_largest(std::size_t tensor, float magnitude);

  // Returns the L2 norm of a quantized tensor's change, over its own. All units must be written.
  [[nodiscard]] double relative_error(std::size_t tensor) const;

 private:
  struct Input {
    Grid bands;
    std::int64_t first_band = 0;
    std::optional<std::size_t> siblings;  // the number of its set, if it is quantized
    std::vector<const Stored*> outputs;
  };

  struct Shard {
    PartedFile& file;
    std::string head;
    std::size_t first_stored = 0;
    std::size_t end_stored = 0;
    std::int64_t first_unit = 0;
    std::int64_t end_unit = 0;
    std::int64_t tail = 0;   // the offset at which the body ends
    bool head_apart = true;  // false if it is too small to be a part of its own, and starts the first part
  };

  // A unit: bands whose codes follow each other in one shard.
  struct Run {
    std::size_t shard;
    std::int64_t first_band;
    std::int64_t bands;
    std::int64_t body_bytes;  // 0 if all of it goes to the tail
  };

  // A piece of a shard's tail, in the share that a unit has left.
  struct Share {
    std::int64_t unit;
    std::int64_t offset_in_file;
    Piece piece;  // its offset counts from the start of the share
  };

  void add_shard(const std::string& name, const std::vector<const Leaf*>& leaves);
  [[nodiscard]] std::vector<Stored> outputs_of(const Leaf& leaf, std::size_t input) const;
  void add_input(const Leaf& leaf);
  void add_runs(Shard& shard, std::size_t first_input);
  void expect_tail(Shard& shard);

  [[nodiscard]] bool leaves_shares() const { return traits().min_part_bytes > 0; }
  [[nodiscard]] std::size_t input_of(std::int64_t band) const;
  [[nodiscard]] std::int64_t head_bytes_in(std::int64_t number) const;
  [[nodiscard]] std::int64_t word_of(const Stored& tensor, std::int64_t slab) const;
  [[nodiscard]] std::span<std::uint32_t> words(std::int64_t number) override;
  [[nodiscard]] float global_scale_of(std::size_t tensor) const;
  void encode_band(const Segment& segment, const std::byte* values, std::span<std::byte* const> outputs);
  Bytes write_apart(std::int64_t number, Bytes encoded) override;
  void write_held() override;
  [[nodiscard]] Location share_file(std::int64_t number) const;
  [[nodiscard]] std::vector<Share> shares_of(const Shard& shard) const;
  void join_shares(const Shard& shard);

  SchemePlan plan_;
  std::deque<Shard> shards_;
  std::deque<Stored> stored_;  // in the order of their data
  std::vector<Input> inputs_;
  std::vector<Run> runs_;
  std::vector<std::uint32_t> words_;  // for each band, its outputs' checksums and the norms of its error
  std::map<std::size_t, std::vector<std::size_t>> sibling_sets_;
  std::map<std::size_t, float> largest_;  // by tensor

  // Pieces of the tails, by their shard and offset. A small write stalls the direct ones in its file, so they
  // wait for their neighbors.
  using HeldPieces = std::map<std::pair<std::size_t, std::int64_t>, std::vector<std::byte>>;
  std::mutex holding_;  // guards the next two
  HeldPieces held_;
  std::int64_t held_bytes_ = 0;
  std::mutex writing_held_;  // guards the next
  HeldPieces unwritten_;
};

}  // namespace tensorferry::safetensors
