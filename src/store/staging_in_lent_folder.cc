// This attempt writes into the temporary folder of another program's save, such as Orbax's.
#include "core/error.h"
#include "store/staging_method.h"

namespace tensorferry {
namespace {

class LentFolder final : public Staging::Method {
 public:
  LentFolder(const Destination& destination, Staging::Role role, const std::string& attempt_name)
      : Method(destination, role) {
    id = role == Staging::Role::kGuest ? attempt_name : new_token();
    if (store_.traits().renames && !destination.place.is_folder()) {
      throw advise(invalid("this process does not see the folder {}", destination.place.shown()),
                   role == Staging::Role::kGuest ? "the processes do not share that file system." : "");
    }
  }

  [[nodiscard]] std::string attempt_name() const override { return id; }
  [[nodiscard]] Location folder() const override { return destination.place; }
  [[nodiscard]] Location place_of(const std::string& name) const override { return folder() / name; }

  std::unique_ptr<OutputFile> open(const std::string& name, std::int64_t size, bool joins) override {
    std::unique_ptr<OutputFile> file = Method::open(name, size, joins);
    const std::scoped_lock lock(mutex_);
    written_.push_back({name});
    return file;
  }

  void require_owner() override {}

  void commit() override {
    sync_folders_of(folder(), written_);
    is_over = true;
  }

  // The folder's owner may leave it behind for long, so the data does not stay in it.
  void clean_up() override {
    std::vector<Entry> files = folder().list_files();
    std::erase_if(files,
                  [&](const Entry& file) { return !is_named_by_id(file.name) || id_in(file.name) != id; });
    store_.remove_files(folder().path, files);
    store_.drop_uploads(folder().path);
  }

 private:
  std::vector<Entry> written_;  // guarded by mutex_
};

}  // namespace

std::unique_ptr<Staging::Method> stage_in_lent_folder(const Destination& destination, Staging::Role role,
                                                      const std::string& attempt_name) {
  return std::make_unique<LentFolder>(destination, role, attempt_name);
}

}  // namespace tensorferry
