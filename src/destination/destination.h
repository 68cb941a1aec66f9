// Decides whether a conversion or a save may write where it was told to.
#pragma once

#include "format/checkpoint.h"
#include "store/staging.h"

namespace tensorferry {

// Resolves `given`, once: every guard and the commit use the result. Throws Error if nothing can be written
// there.
[[nodiscard]] Destination resolve_destination(const Location& given, Destination::Kind kind);

// Something that a command reads.
struct Input {
  std::string role;                   // for messages, such as "source"
  Location given;                     // as the user named it, which may be a whole run
  Location read;                      // the item, model folder or file
  std::vector<Location> shards = {};  // those that an index places in other folders
};

// Throws Error if the output would replace any of `input` or a step of its run, or change what it reads as.
void require_spared(const Destination& destination, bool writes_orbax, const Input& input);

// Throws Error if the output would replace `file`.
void require_file_spared(const Destination& destination, const Location& file, const std::string& role);

// What a caller may do to what is at the destination.
struct Permission {
  bool overwrite = false;
  const char* how_to_ask;  // for overwrite, in the caller's own terms
};

// Returns the files that the output replaces. Throws Error unless the place is free, or holds one checkpoint
// and nothing else, and may be overwritten.
[[nodiscard]] std::vector<Entry> files_to_replace(const Destination& destination,
                                                  const Permission& permission);

// What is wrong if the folder that will hold `where` lacks room for `bytes`, or else nothing.
[[nodiscard]] std::string lack_of_space(const Location& where, std::int64_t bytes, std::string_view purpose);

}  // namespace tensorferry
