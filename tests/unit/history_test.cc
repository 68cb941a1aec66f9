// Random histories of two managers, two converters, a reader and a bystander on one store, with kills and
// faults. Nothing that was committed or that the bystander wrote is lost unless that was asked for, and no
// read gives another save's value.
//
// TENSORFERRY_HISTORIES=COUNT runs more of them. TENSORFERRY_HISTORY=SEED runs one, and prints its calls.
#include <gtest/gtest.h>
#include <unistd.h>

#include "destination/own_files.h"
#include "engine/fill.h"
#include "format/any/open.h"
#include "interleaving.h"
#include "outputs.h"
#include "train/manager.h"
#include "view/gather.h"

namespace tensorferry {
namespace {

using Mishap = Host::Mishap;

Resources little() { return {.memory = 32 * kMiB, .threads = 1}; }

// Every byte of a save's tensors is its number, and all saves have the same names and sizes.
Tree tree_of_save(int save) {
  const std::string bytes(64, static_cast<char>(save));
  Tree tree;
  for (const char* name : {"a", "b"})
    tree.push_back({parse_path(name), literal(DType::kUint8, {64}, std::as_bytes(std::span(bytes)))});
  return tree;
}

std::string state_of_save(int save) { return fmt::format(R"({{"save":{}}})", 100 + save); }

// Returns the number of the save that all of the checkpoint is from.
int save_in(const Checkpoint& checkpoint) {
  std::string bytes(128, '\0');
  EXPECT_EQ(checkpoint.tree.size(), 2) << checkpoint.location.path;
  std::vector<Request> requests;
  for (std::size_t i = 0; i < std::min<std::size_t>(checkpoint.tree.size(), 2); ++i)
    requests.push_back({&checkpoint.tree[i], whole({64}), MutableBytes(bytes_in(bytes) + 64 * i, 64)});
  fill(requests, little());
  const int save = static_cast<unsigned char>(bytes[0]);
  // One file's sidecar follows it, and until then nothing can tell a garbled read.
  EXPECT_TRUE(bytes == std::string(128, bytes[0]) ||
              (!checkpoint.has_checksums && checkpoint.location.name() == "one.safetensors"))
      << checkpoint.location.path << " mixes two saves";
  if (checkpoint.item == "default") {
    EXPECT_EQ(checkpoint.step_content.metadata, state_of_save(save));
    EXPECT_EQ(checkpoint.step_content.iterators.count, 1);
    EXPECT_EQ(checkpoint.step_content.iterators.read(0), state_of_save(save));
  }
  return save;
}

struct Place {
  std::string name;
  bool is_real = false;  // the machine's own disk, and otherwise one in memory
  Store::Traits traits;
  Quirks quirks;
};

void PrintTo(const Place& place, std::ostream* out) { *out << place.name; }

class History {
 public:
  History(const Place& place, std::uint64_t seed, bool is_logged)
      : place_(place), random_(seed), is_logged_(is_logged) {
    root_ = place.is_real ? locate(fmt::format("{}history-{}", testing::TempDir(), getpid())).resolved()
                          : Location{std::make_shared<MemoryStore>(place.traits), "/exp"};
  }
  History(const History&) = delete;
  ~History() { root_.store->remove(root_.path); }

  void run() {
    if (overwrites_) convert_once(root_.store);
    const auto as_job = [this](void (History::*job)(std::size_t)) {
      return [this, job](std::size_t self) { (this->*job)(self); };
    };
    turns_.run({as_job(&History::train), as_job(&History::train), as_job(&History::convert_often),
                as_job(&History::convert_often), as_job(&History::read_often), as_job(&History::stand_by)});
    check_run();
    check_model();
    check_bystander();
  }

 private:
  struct Try {
    int save;
    std::int64_t start;
    std::int64_t end = 0;
    bool succeeded = false;
  };

  [[nodiscard]] Location on(const std::shared_ptr<Store>& store, const std::string& name) const {
    return {store, (root_ / name).path};
  }

  void log(const std::string& line) const {
    if (is_logged_) fmt::print("{}\n", line);
  }

  std::shared_ptr<Host> new_life(std::size_t self, std::int64_t usual_calls) {
    const Mishap mishap =
        is_calm_ ? Mishap::kNone
                 : random_.pick({Mishap::kNone, Mishap::kKill, Mishap::kKill, Mishap::kFailedCall,
                                 Mishap::kLostAnswer, Mishap::kGarbledRead});
    const auto pause = [this, self](bool is_change) { turns_.pause(self, is_change && random_.one_in(40)); };
    auto host =
        std::make_shared<Host>(root_.store, place_.quirks, pause, mishap, random_.between(1, usual_calls));
    if (is_logged_)
      host->log = [this, self](const std::string& call) { log(fmt::format("{} {}", self, call)); };
    return host;
  }

  // Any job may fail, but none may take what it finds for damage: nothing in a history is damaged.
  bool succeeds(const std::function<void()>& work) const {
    try {
      work();
      return true;
    } catch (const Error& error) {
      log(std::string("failed: ") + error.what());
      EXPECT_NE(error.kind(), Error::Kind::kDamaged) << error.what();
      return false;
    }
  }

  [[nodiscard]] Manager manager_on(const std::shared_ptr<Store>& store) const {
    return {on(store, "run"),
            {.retention = {keep_}, .orbax = {.ocdbt = has_ocdbt_}, .resources = little()},
            std::make_shared<ProcessGroup>(),
            std::make_shared<ProcessGroup>()};
  }

  static std::int64_t resume(Manager& manager) {
    std::vector<std::string> notes;
    const std::int64_t step = manager.restore(std::nullopt, save_in, notes).value_or(0);
    for (const std::string& note : notes) EXPECT_EQ(note.find("is damaged"), std::string::npos) << note;
    return step;
  }

  void save_step(Manager& manager, std::int64_t step) {
    const int save = ++saves_;
    manager.save(step, tree_of_save(save), state_of_save(save), state_of_save(save), {.waits = true});
    log(fmt::format("acknowledged: step {} is save {}", step, save));
    acknowledged_.emplace(step, save);
  }

  void train(std::size_t self) {
    for (int life = 0; life < 2; ++life) {
      succeeds([&] {
        const std::int64_t newest = acknowledged_.empty() ? 0 : acknowledged_.rbegin()->first;
        Manager manager = manager_on(new_life(self, 700));
        const std::int64_t resumed = resume(manager);
        EXPECT_GE(resumed, newest) << "a resume went back behind an acknowledged step";
        for (std::int64_t step = resumed + 1; step <= resumed + 2; ++step) save_step(manager, step);
      });
    }
  }

  void convert_once(const std::shared_ptr<Store>& store, int save = 0) {
    const bool resumes = save != 0;
    if (!resumes) save = ++saves_;
    if (!resumes)
      sources_.emplace(save, stored_in_memory(tree_of_save(save), fmt::format("/source-{}", save)));
    if (!resumes) put(sources_.at(save) / "tokenizer.json", "{}");
    const std::size_t number = conversions_.size();
    conversions_.push_back({save, turns_.now()});
    const ConvertOptions options{.to = output_.to,
                                 .overwrite = overwrites_,
                                 .resume = resumes,
                                 .orbax = output_.orbax,
                                 .resources = little()};
    conversions_[number].succeeded =
        succeeds([&] { convert(sources_.at(save), on(store, model_), options, nullptr, kAfterEachUnit); });
    conversions_[number].end = turns_.now();
    log(fmt::format("conversion of save {}: {}", save, conversions_[number].succeeded));
  }

  void convert_often(std::size_t self) {
    convert_once(new_life(self, 250));
    if (!is_calm_) convert_once(new_life(self, 250), random_.one_in(2) ? conversions_.back().save : 0);
  }

  void read_often(std::size_t self) {
    for (int turn = 0; turn < 6; ++turn) {
      turns_.pause(self, random_.one_in(2));
      succeeds([&] {
        const Checkpoint checkpoint =
            open_checkpoint(on(new_life(self, 100), turn % 2 == 0 ? "run" : model_));
        save_in(checkpoint);
      });
    }
  }

  void stand_by(std::size_t self) {
    for (int turn = 0; turn < (is_calm_ ? 0 : 4); ++turn) {
      turns_.pause(self, true);
      const std::int64_t step = random_.between(1, 4);
      // An overwrite is asked to replace a model's tokenizer, whoever wrote it.
      const std::string name = random_.pick<std::string>(
          {fmt::format("run/{}/eval.json", step), fmt::format("run/{}/default/notes/today.txt", step),
           fmt::format("run/best_{}.orbax-checkpoint-tmp/d/0", step),
           fmt::format("run/pretrained_{}/_METADATA", step), "model/notes.txt", "model/run1/5/default/d/0",
           overwrites_ ? "notes.txt" : "model/tokenizer.json"});
      const std::string content = fmt::format("the bystander's file {}", turn);
      if (!root_.store->compare_and_swap((root_ / name).path, std::nullopt, content)) continue;
      log("the bystander wrote " + name);
      bystanders_.push_back(content);
    }
  }

  // Ends with the job that comes next, which has no mishap.
  void check_run() {
    const auto next = std::make_shared<Host>(
        root_.store, place_.quirks, [](bool) {}, Mishap::kNone, 0);
    Manager manager = manager_on(next);
    const std::set<std::int64_t> steps = manager.steps();
    for (const auto& [step, save] : acknowledged_) {
      const std::int64_t newer = std::distance(steps.upper_bound(step), steps.end());
      if (keep_ > 0 && newer >= keep_) continue;
      ASSERT_TRUE(steps.contains(step)) << "step " << step << " is lost";
      EXPECT_EQ(save_in(manager.peek(step)), save) << "step " << step;
    }
    EXPECT_TRUE(!is_calm_ || !acknowledged_.empty());
    EXPECT_NO_THROW(save_step(manager, resume(manager) + 1));
  }

  void check_model() {
    const auto next = std::make_shared<Host>(
        root_.store, place_.quirks, [](bool) {}, Mishap::kNone, 0);
    const bool is_file = model_.ends_with(".safetensors");
    const Destination model =
        destination_at(on(next, model_), is_file ? Destination::Kind::kFile : Destination::Kind::kFolder);
    // Where a switch was cut and the bystander has made the folder anew, the error asks to move that away.
    if (!succeeds([&] { settle(model); })) {
      ASSERT_FALSE(bystanders_.empty());
      ASSERT_EQ(root_.store->rename(model.place.path, (root_ / "moved").path), Renamed::kDone);
      settle(model);
    }
    // A conversion cannot be what is there if one that began after its end has succeeded.
    std::set<int> possible;
    std::set<int> succeeded;
    for (const Try& each : conversions_) {
      const auto follows = [&](const Try& later) { return later.succeeded && later.start > each.end; };
      if (std::ranges::none_of(conversions_, follows)) possible.insert(each.save);
      if (each.succeeded) succeeded.insert(each.save);
    }
    if (is_calm_) {
      EXPECT_GE(succeeded.size(), overwrites_ ? 2 : 1) << "neither of two writers succeeded";
    }
    if (!overwrites_) {
      EXPECT_LE(succeeded.size(), 1) << "two writers succeeded";
    }
    if (!succeeded.empty()) {
      int save = 0;
      ASSERT_NO_THROW(save = save_in(open_checkpoint(on(next, model_)))) << "a committed conversion is lost";
      EXPECT_TRUE((overwrites_ ? possible : succeeded).contains(save)) << "the model is save " << save;
    }
    if (!bystanders_.empty() && !is_file) return;
    overwrites_ = true;
    convert_once(next);
    EXPECT_TRUE(conversions_.back().succeeded) << "what is left stands in the next conversion's way";
  }

  void check_bystander() const {
    std::set<std::string> contents;
    for (const auto& [path, content] : files_at(root_)) {
      if (path.find("/attempt-") == std::string::npos) contents.insert(content);
    }
    for (const std::string& content : bystanders_)
      EXPECT_TRUE(contents.contains(content)) << content << " is lost";
  }

  const Place& place_;
  Random random_;
  const bool is_logged_;
  Location root_;
  Interleaving turns_{random_, random_.pick({2, 10, 60})};

  const bool is_calm_ = random_.one_in(5);  // nothing goes wrong, and the bystander stays away
  bool overwrites_ = random_.one_in(2);
  const std::int64_t keep_ = random_.between(0, 2);
  const bool has_ocdbt_ = !random_.one_in(3);
  const OutputKind output_ = output_kinds().at(random_.between(0, 4));
  const std::string model_ = output_.path.ends_with(".safetensors") ? "one.safetensors" : "model";

  int saves_ = 0;
  std::multimap<std::int64_t, int> acknowledged_;  // the saves of each step
  std::map<int, Location> sources_;
  std::vector<Try> conversions_;
  std::vector<std::string> bystanders_;  // the contents of its files
};

std::int64_t setting(const char* name, std::int64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? parse_index(text).value_or(otherwise) : otherwise;
}

const std::vector<Place>& places() {
  static const std::vector<Place> all{
      {"Disk", true},
      {"NetworkDisk", false, kDisk, {.shares_locks = false, .exchanges = false}},
      {"MountedBucket", false, kDisk, {.shares_locks = false, .exchanges = false, .renames_folders = false}},
      {"Bucket", false, bucket_with_parts_of(5 * kMiB)}};
  return all;
}

class Histories : public testing::TestWithParam<Place> {};

TEST_P(Histories, LoseNothingAndMixNothing) {
  const std::int64_t only = setting("TENSORFERRY_HISTORY", -1);
  const std::int64_t count = setting("TENSORFERRY_HISTORIES", 200) / std::ssize(places());
  for (std::int64_t seed = std::max<std::int64_t>(only, 0);
       seed < (only < 0 ? count : only + 1) && !HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("TENSORFERRY_HISTORY={}", seed));
    EXPECT_NO_THROW(History(GetParam(), seed, only >= 0).run());
    // The trace does not reach the jobs' threads.
    EXPECT_FALSE(HasFailure());
  }
}

// These seeds have rare races: a model is replaced between its sidecar and its shard, a file appears between
// two looks at the destination, a late process sets a step aside, and a slow attempt writes after its commit.
TEST(RareHistories, LoseNothingAndMixNothing) {
  History(places()[0], 984, false).run();
  History(places()[0], 1482, false).run();
  History(places()[2], 113, false).run();
  History(places()[2], 827, false).run();  // A folder appears in the place of the flag.
  History(places()[2], 2124, false).run();
  History(places()[3], 673, false).run();
  History(places()[2], 92, false).run();    // A model is opened while its sidecar is being replaced.
  History(places()[3], 1113, false).run();  // A slow attempt writes its index after the one that resumed it.
  History(places()[3], 1886, false).run();  // A loser's sidecar lands beside the next attempt's file.
}

INSTANTIATE_TEST_SUITE_P(Stores, Histories, testing::ValuesIn(places()), testing::PrintToStringParamName());

}  // namespace
}  // namespace tensorferry
