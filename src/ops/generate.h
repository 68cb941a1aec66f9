// Generation from a prompt that is not yet tokenized.
#pragma once
#include "format/checkpoint.h"
#include "tensorferry/generate.h"

namespace tensorferry {

// Returns the prompt's tokens. `files` are those of the model at `checkpoint`, as it was opened to be run, so
// the tokenizer and the weights come from the same step of a run or commit of the Hub.
using TokenizePrompt =
    std::function<std::vector<std::int64_t>(const Location& checkpoint, const ModelFiles& files)>;

// Ignores `options.ids`.
GenerateReport generate(const std::string& checkpoint, const GenerateOptions& options,
                        const TokenizePrompt& tokenize);

}  // namespace tensorferry
