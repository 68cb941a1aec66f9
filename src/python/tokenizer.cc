#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/error.h"
#include "core/text.h"
#include "format/any/open.h"
#include "lora/adapter.h"
#include "python/bindings.h"
#include "weights/resolve.h"
#include "weights/tokenizer_files.h"

namespace tensorferry::python {
namespace {

constexpr const char* kTokenizerFile = "tokenizer.json";
constexpr std::int64_t kMaxTokenizerBytes = 256 * kMiB;

// Wraps a tokenizer of the `tokenizers` package.
class PackageTokenizer final : public cli::Tokenizer {
 public:
  explicit PackageTokenizer(const Location& file) {
    const std::string text = file.read(kMaxTokenizerBytes);
    const nb::gil_scoped_acquire gil;
    tokenizer_ = keep(nb::module_::import_("tensorferry._logits")
                          .attr("load_tokenizer")(nb::bytes(text.data(), text.size()), file.shown()));
  }

  [[nodiscard]] std::vector<std::int64_t> encode(const std::string& text) const override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::vector<std::int64_t>>(tokenizer_->attr("encode")(text).attr("ids"));
  }

  [[nodiscard]] std::string decode(const std::vector<std::int64_t>& ids) const override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::string>(tokenizer_->attr("decode")(ids));
  }

 private:
  std::shared_ptr<nb::object> tokenizer_;
};

}  // namespace

std::shared_ptr<cli::Tokenizer> tokenizer_for(const cli::Arguments& arguments) {
  const Checkpoint checkpoint = open_checkpoint(arguments.first, arguments.selection);
  ModelFiles files = require_model(checkpoint, arguments.model).files;
  if (const std::string& adapter = arguments.generate.adapter.path;
      !adapter.empty() && arguments.model.tokenizer.empty())
    files = overlaid(std::move(files), tokenizer_files(lora::open_adapter(adapter).files));
  if (!files.contains(kTokenizerFile)) {
    throw advise(invalid("{} has no {}, which --prompt needs", checkpoint.location.shown(), kTokenizerFile),
                 {}, "name the model's folder with --tokenizer, or give the tokens with --ids");
  }
  try {
    return std::make_shared<PackageTokenizer>(files.at(kTokenizerFile));
  } catch (const nb::python_error& error) {
    const nb::gil_scoped_acquire gil;
    throw invalid("{}", printable(nb::str(error.value()).c_str()));
  }
}

}  // namespace tensorferry::python
