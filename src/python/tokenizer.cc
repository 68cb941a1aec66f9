#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/error.h"
#include "core/knowledge.h"
#include "core/text.h"
#include "format/hf/token_ids.h"
#include "python/bindings.h"
#include "weights/tokenizer_files.h"

namespace tensorferry::python {
namespace {

// Returns the content of the files that a chat template is made from.
std::map<std::string, std::string> chat_files(const ModelFiles& files) {
  std::map<std::string, std::string> texts;
  for (const auto& [name, file] : files) {
    if (is_known("chat_templates", name) || (is_known("tokenizer_settings", name) && name.ends_with(".json")))
      texts[name] = file.read(kMaxTokenizerBytes);
  }
  return texts;
}

Error error_in_package(const nb::python_error& error) {
  const nb::gil_scoped_acquire gil;
  return error_from(error).value_or(invalid("{}", printable(nb::str(error.value()).c_str())));
}

// Wraps a tokenizer of the `tokenizers` package.
class PackageTokenizer final : public cli::Tokenizer {
 public:
  explicit PackageTokenizer(bool chat) : chat_(chat) {}

  void load(const Location& checkpoint, const ModelFiles& files) override try {
    if (!files.contains(kTokenizerFile)) {
      throw advise(invalid("{} has no {}, which --prompt needs", checkpoint.shown(), kTokenizerFile), {},
                   "name the model's folder with --tokenizer, or give the tokens with --ids");
    }
    if (chat_) chat_files_ = chat_files(files);
    const Location& file = files.at(kTokenizerFile);
    const std::string text = file.read(kMaxTokenizerBytes);
    const nb::gil_scoped_acquire gil;
    tokenizer_ = keep(nb::module_::import_("tensorferry._logits")
                          .attr("load_tokenizer")(nb::bytes(text.data(), text.size()), file.shown()));
  } catch (const nb::python_error& error) {
    throw error_in_package(error);
  }

  [[nodiscard]] std::vector<std::int64_t> encode(const std::string& text) const override try {
    const nb::gil_scoped_acquire gil;
    nb::object whole = nb::cast(text);
    if (chat_) {
      nb::dict files;
      for (const auto& [name, content] : chat_files_)
        files[nb::cast(name)] = nb::bytes(content.data(), content.size());
      whole = nb::module_::import_("tensorferry._chat").attr("as_chat")(files, text);
    }
    // A template writes the special tokens itself.
    const nb::object encoded = tokenizer_->attr("encode")(whole, nb::arg("add_special_tokens") = !chat_);
    return nb::cast<std::vector<std::int64_t>>(encoded.attr("ids"));
  } catch (const nb::python_error& error) {
    throw error_in_package(error);
  }

  [[nodiscard]] std::string decode(const std::vector<std::int64_t>& ids) const override {
    const nb::gil_scoped_acquire gil;
    return nb::cast<std::string>(tokenizer_->attr("decode")(ids));
  }

 private:
  bool chat_;
  std::map<std::string, std::string> chat_files_;
  std::shared_ptr<nb::object> tokenizer_;
};

}  // namespace

std::shared_ptr<cli::Tokenizer> package_tokenizer(bool chat) {
  return std::make_shared<PackageTokenizer>(chat);
}

}  // namespace tensorferry::python
