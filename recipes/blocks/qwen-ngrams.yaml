# The table of hashed n-grams that one layer of Qwen3.8-Flash-Next has.
version: 1

defaults:
  ple_conv_kernel_size: 4
  ngram_size: 3
  heads_per_ngram: 8
  ngram_vocab_size_base: 20000000
  make_ngram_vocab_size_divisible_by: 128
  split_ngram_parts: 512
  seed: 1234

let:
  has_ple: len(config.ple_layer_ids) > 0
  ple_layer: config.ple_layer_ids[0] - 1 if has_ple # the config counts from 1
  ple_embed: config.ple_embed_dim ?? embed
  ple_taps: config.ple_conv_kernel_size
  # Each head has a prime number of rows, and all lie in one table.
  ngram_heads: (config.ngram_size - 1) * config.heads_per_ngram
  head_rows: primes(config.ngram_vocab_size_base, ngram_heads)
  head_starts: sums_before(head_rows)
  row_step: config.make_ngram_vocab_size_divisible_by
  rows: (head_starts[ngram_heads - 1] + head_rows[ngram_heads - 1] + row_step - 1) // row_step * row_step
  columns: ple_embed / ngram_heads
  shards: config.split_ngram_parts
  shard_rows: rows / shards
  table_form: ('shards' if has_ple and shards > 1 and not rows % shards else 'whole')
  ngrams: 'model.layers.{ple_layer}.ple.ple_embedding'
  constants: ([['{ngrams}.ngram_heads_vocab_sizes', head_rows], ['{ngrams}.ngram_heads_offsets', head_starts],
    ['{ngrams}.layer_multipliers', hash_multipliers(config.seed, vocab, config.ngram_size)]] if has_ple)

indices:
  shard: shards

choices:
  table_form: {shards: {}, whole: {}}

tensors:
  - when: layer == ple_layer
    hf: model.layers.{layer}.ple
    maxtext: ple
    tensors:
      - {hf: key_proj.weight, maxtext: key_proj/kernel, axes: wide ple_embed -> ple_embed wide}
      - {hf: value_proj.weight, maxtext: value_proj/kernel, axes: embed ple_embed -> ple_embed embed}
      - {hf: norm_key.weight, maxtext: norm_key/scale, axes: wide}
      - {hf: norm_query.weight, maxtext: norm_query/scale, axes: wide}
      - {hf: norm_conv.weight, maxtext: norm_conv/scale, axes: wide}
      - {hf: conv1d.weight, maxtext: conv1d/kernel, axes: wide 1 ple_taps -> ple_taps 1 wide}
      - hf: ple_embedding.ngram_embedding
        maxtext: ple_embedding/ngram_embedding
        tensors:
          - {when: table_form == 'whole', hf: weight, maxtext: embedding, axes: rows columns}
          - when: table_form == 'shards'
            hf: shard_{shard}.weight
            maxtext: embedding
            axes: shards shard_rows columns -> (shards shard_rows) columns

refuse:
  - when: len(config.ple_layer_ids) > 1
    say: it has {len(config.ple_layer_ids)} ple_layer_ids, and MaxText gives only one layer a table of n-grams
  - when: has_ple and rows % shards
    hf: "*.ngram_embedding.shard_*"
    say: the table's {rows} rows do not make {shards} equal shards (split_ngram_parts)

arguments:
  use_ple_layer: has_ple
  ple_layer_id: ple_layer
  ple_embed_dim: ple_embed if has_ple
  ple_conv_kernel_size: ple_taps if has_ple
  ple_seed: config.seed if has_ple
  ple_eos_token_id: config.eos_token_id[0] ?? config.eos_token_id if has_ple
  ngram_size: config.ngram_size if has_ple
  heads_per_ngram: config.heads_per_ngram if has_ple
  ngram_vocab_size_base: config.ngram_vocab_size_base if has_ple
  make_ngram_vocab_size_divisible_by: row_step if has_ple
  split_ngram_parts: shards if has_ple
