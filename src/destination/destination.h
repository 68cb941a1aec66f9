// Decides whether a conversion or a save may write where it was told to.
//
// resolve_destination() turns the user's path into a Destination (store/staging.h). require_spared() keeps
// the output off each Input. files_to_replace() lists what --overwrite gives up, and asks own_files.h which
// files belong to the old checkpoint. Nothing here writes or deletes: the staging does that when it commits.
#pragma once

#include "format/checkpoint.h"
#include "store/staging.h"

namespace tensorferry {

// Resolves `given`. Call it once, so that every guard and the commit use the same result. Throws Error if
// nothing can be written there.
[[nodiscard]] Destination resolve_destination(const Location& given, Destination::Kind kind);

// Something that a command reads.
struct Input {
  std::string role;                   // for messages, such as "source"
  Location given;                     // as the user named it, which may be an entire run
  Location read;                      // the item, model folder or file
  std::vector<Location> shards = {};  // the shards that an index places in other folders
};

// Throws Error if the output would replace any of `input` or a step of its run, or change what it reads as.
void require_spared(const Destination& destination, bool writes_orbax, const Input& input);

// Throws Error if the output would replace `file`.
void require_file_spared(const Destination& destination, const Location& file, const std::string& role);

// Says what a caller may do to what is at the destination.
struct Permission {
  bool overwrite = false;
  const char* how_to_ask;  // how to ask for overwriting, in the caller's own terms
};

// Returns the files that the output replaces. Throws Error unless the place is free, or holds one checkpoint
// and nothing else, and may be overwritten.
[[nodiscard]] std::vector<Entry> files_to_replace(const Destination& destination,
                                                  const Permission& permission);

// Returns a message if the folder that will hold `where` lacks space for `bytes`, and otherwise an empty
// string.
[[nodiscard]] std::string lack_of_space(const Location& where, std::int64_t bytes, std::string_view purpose);

}  // namespace tensorferry
