#include "core/text.h"
#include "engine/rounded.h"
#include "engine/run.h"
#include "ops/convert/checked_units.h"
#include "ops/convert/convert.h"
#include "ops/convert/quantizing.h"

namespace tensorferry {
namespace {

// Less than this is quick to redo, so a stopped conversion leaves nothing behind.
constexpr std::int64_t kWorthKeepingBytes = kGiB;

class ConversionRun {
 public:
  ConversionRun(const Conversion& conversion, const Journal::Pace& pace, ConvertReport& report)
      : conversion_(conversion),
        writer_(conversion.writer()),
        report_(report),
        fingerprint_(conversion.can_resume ? conversion.fingerprint() : Fingerprint()),
        journal_(writer_, pace),
        losses_(writer_.tensors().size()) {}

  void run(Plan plan, Cluster* cluster) {
    total_bytes_ = plan.bytes;
    if (conversion_.can_resume) writer_.expect_interruptions();
    const bool is_resumed = begin();
    try {
      Sidecar sidecar = carry_files(conversion_.converted, conversion_.output, *staging_);
      write_units(std::move(plan), cluster);
      writer_.finish(std::move(sidecar));
      throw_if_cancelled(conversion_.options.resources.cancel);
      staging_->commit();
    } catch (const Error& error) {
      throw keep_or_not(staging_->cause_of(error));
    }
    if (is_resumed || cluster != nullptr) staging_->remove_unadopted();
    report_.rounded =
        rounded_of(writer_.tensors(), losses_, [&](std::size_t i) { return writer_.names()[i]; });
    if (conversion_.output.quantizer != nullptr)
      report_.largest_errors = largest_errors(*conversion_.output.quantizer);
  }

 private:
  // Returns whether it continues an earlier attempt.
  bool begin() {
    const Destination& destination = conversion_.destination;
    const std::optional<Staging::Earlier> left =
        conversion_.options.resume ? Staging::find_earlier(destination) : std::nullopt;
    const std::optional<Fingerprint> earlier = left ? journal_.read_fingerprint(left->journal) : std::nullopt;
    if (const std::string change = earlier ? difference(*earlier, fingerprint_) : ""; !change.empty())
      throw cannot_resume(change, "give the same source and flags, or leave out --resume to start again");
    if (!earlier || !left || left->attempt_name.empty()) {
      writer_.begin(staging_.emplace(destination));
      if (conversion_.can_resume) journal_.begin(staging_->journal(), fingerprint_);
      return false;
    }
    writer_.begin(staging_.emplace(destination, Staging::Role::kResumed, left->attempt_name));
    try {
      journal_.replay(staging_->journal(), [&](const UnitResult& result) { restore(result); });
      writer_.resume();
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::kDamaged) throw;
      throw cannot_resume(first_line(error), "leave out --resume to start again");
    }
    resumed_bytes_ = done_bytes_;
    report_.notes.push_back(fmt::format("resumed with {} of {} already written",
                                        format_bytes(in_output(done_bytes_)), format_bytes(report_.bytes)));
    return true;
  }

  // Units are counted by the bytes that they take in, and a scheme writes fewer.
  [[nodiscard]] std::int64_t in_output(std::int64_t bytes) const {
    if (report_.bytes == total_bytes_) return bytes;
    return static_cast<std::int64_t>(static_cast<double>(bytes) / total_bytes_ * report_.bytes);
  }

  [[nodiscard]] Error cannot_resume(const std::string& why, const char* fix) const {
    return advise(invalid("cannot resume {}: {}", conversion_.destination.place.shown(), why), {}, fix);
  }

  void count(const UnitResult& result) {
    const std::int64_t payload = payload_of(writer_, writer_.unit(result.record.number));
    const std::scoped_lock lock(mutex_);
    done_bytes_ += payload;
    for (const auto& [tensor, loss] : result.losses) {
      if (tensor >= losses_.size())
        throw damaged("a record of unit {} names no tensor", result.record.number);
      losses_[tensor] += loss;
      const bool is_model = conversion_.converted.must_be_finite ||
                            conversion_.converted.to == Target::kMaxText ||
                            conversion_.converted.to == Target::kLibrary;
      if (loss.overflowed > 0 && is_model && !conversion_.options.model.allow.nan) {
        throw advise(invalid("{} has values that are too large for {}, and would become Inf",
                             printable(writer_.names()[tensor]), name_of(writer_.tensors()[tensor].dtype())),
                     {}, "choose a wider --dtype, or add --allow nan");
      }
    }
  }

  void restore(const UnitResult& result) {
    if (writer_.restore(result.record)) count(result);
  }

  void write_units(Plan plan, Cluster* cluster) {
    const Resources& resources = conversion_.options.resources;
    Task left;
    for (std::int64_t number = 0; number < writer_.unit_count(); ++number) {
      if (!writer_.is_written(number)) left.push_back(number);
    }
    CheckedUnits units(conversion_, left);
    if (units.unit_count() < writer_.unit_count()) plan = make_plan(units, resources);
    if (cluster == nullptr) {
      if (conversion_.output.quantizer != nullptr)
        measure_for_units(*conversion_.output.quantizer, left, resources);
      tensorferry::run(units, plan, resources, {}, [&](std::int64_t place, const Losses& losses) {
        UnitResult result{writer_.record(left[place]), losses};
        count(result);
        if (conversion_.can_resume) journal_.add({std::move(result)});
      });
      return;
    }
    dispatch(conversion_, fingerprint_, staging_->attempt_name(), left, plan, *cluster,
             [&](std::vector<UnitResult> results) {
               for (const UnitResult& result : results) restore(result);
               journal_.add(std::move(results));
               if (resources.progress) resources.progress(done_bytes_ - resumed_bytes_, plan.bytes);
             });
  }

  // Leaves out the units in files that must be finished to last.
  [[nodiscard]] std::int64_t durable_bytes() const {
    std::int64_t bytes = 0;
    for (std::int64_t number = 0; number < writer_.unit_count(); ++number) {
      if (writer_.is_written(number) && writer_.can_flush(number))
        bytes += payload_of(writer_, writer_.unit(number));
    }
    return bytes;
  }

  // An input error would recur on resume. A stop, a full disk or an unreachable store may be transient.
  Error keep_or_not(const Error& error) {
    const bool may_pass = conversion_.can_resume && !is_about_input(error);
    const std::int64_t durable = may_pass ? durable_bytes() : 0;
    if (durable < (conversion_.options.resume ? 1 : kWorthKeepingBytes) || !staging_->keep()) return error;
    try {
      if (error.kind() == Error::Kind::kCancelled) journal_.save();
    } catch (const Error&) {
      // The journal is still valid without its last page.
    }
    return advise(
        error, {},
        fmt::format("{} of {} is written, and kept in {}. To go on, run it again with --resume.",
                    format_bytes(in_output(durable)), format_bytes(report_.bytes), staging_->root().shown()));
  }

  const Conversion& conversion_;
  Writer& writer_;
  ConvertReport& report_;
  const Fingerprint fingerprint_;
  std::optional<Staging> staging_;
  Journal journal_;
  std::int64_t total_bytes_ = 0;
  std::int64_t resumed_bytes_ = 0;

  std::mutex mutex_;  // guards all below
  std::int64_t done_bytes_ = 0;
  std::vector<Loss> losses_;
};

}  // namespace

void run_conversion(const Conversion& conversion, Plan plan, Cluster* cluster, const Journal::Pace& pace,
                    ConvertReport& report) {
  ConversionRun(conversion, pace, report).run(std::move(plan), cluster);
}

}  // namespace tensorferry
