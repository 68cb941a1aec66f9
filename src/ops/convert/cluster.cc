#include "ops/convert/cluster.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "engine/run.h"
#include "engine/subset.h"
#include "format/any/open.h"

namespace tensorferry {
namespace {

// Starting and draining a lot takes a few requests' time, and a lost worker loses one lot.
constexpr std::int64_t kLeastLotBytes = 16 * kMiB;
constexpr std::int64_t kMostLotBytes = 2 * kGiB;
constexpr std::int64_t kLeastRounds = 4;

// Whole batches, so that a chunk which several units draw on is still read once.
std::vector<Lot> deal(const Lot& units, const Plan& plan, std::int64_t workers) {
  std::int64_t total = 0;
  std::size_t spilling = 0;  // the batches that go through the scratch folder come first
  for (std::size_t i = 0; i < plan.batches.size(); ++i) {
    total += plan.batches[i].bytes;
    if (!plan.batches[i].last_uses.empty()) spilling = i + 1;
  }
  const std::int64_t count = workers * std::max(kLeastRounds, ceil_div(total, workers * kMostLotBytes));
  const std::int64_t share = std::max(ceil_div(total, count), kLeastLotBytes);
  std::vector<Lot> lots;
  std::int64_t dealt = 0;
  std::int64_t end = 0;
  for (std::size_t i = 0; i < plan.batches.size(); ++i) {
    const Batch& batch = plan.batches[i];
    if (dealt >= end && (i == 0 || i >= spilling || !plan.batches[i - 1].last_uses.empty())) {
      lots.emplace_back();
      end = round_up(dealt + 1, share);
    }
    for (const std::uint32_t place : std::span(plan.order).subspan(batch.first, batch.count))
      lots.back().push_back(units[place]);
    dealt += batch.bytes;
  }
  return lots;
}

}  // namespace

void spread(const Conversion& conversion, const Fingerprint& fingerprint, const std::string& staging_ticket,
            const Lot& units, const Plan& plan, Cluster& cluster,
            const std::function<void(std::vector<Receipt>)>& on_written) {
  if (units.empty()) return;
  conversion.writer().open_to_guests();
  nlohmann::json ticket{{"fingerprint", fingerprint}, {"staging", staging_ticket}};
  // The run may have a newer step by the time that a worker looks.
  if (conversion.step) ticket["step"] = *conversion.step;
  const std::unique_ptr<Cluster, decltype([](Cluster* running) { running->stop(); })> stopper(&cluster);
  const std::vector<Lot> lots = deal(units, plan, std::max(cluster.connect(), 1));
  cluster.start(dump_json(ticket), lots);
  for (std::size_t left = lots.size(); left > 0;) {
    throw_if_cancelled(conversion.options.resources.cancel);
    const std::string receipts = cluster.collect();
    on_written(receipts.empty() ? std::vector<Receipt>() : decode_receipts(receipts));
    if (!receipts.empty()) --left;
  }
}

Worker::Worker(const Location& source, const Location& destination, const ConvertOptions& options,
               const std::string& ticket) {
  const nlohmann::json driver = parse_json(ticket, "the driver's ticket");
  Selection selection = options.selection;
  if (driver.contains("step")) selection.step = driver["step"];
  conversion_.emplace(open_checkpoint(source, selection), destination, options);
  if (const std::string change = difference(driver.at("fingerprint"), conversion_->fingerprint());
      !change.empty()) {
    throw advise(invalid("this worker would not write what the driver has planned: {}", change),
                 "the machines have different files or releases, or the source has changed.");
  }
  staging_.emplace(conversion_->destination, Staging::Role::kGuest, driver.at("staging"));
  conversion_->writer().begin_as_guest(*staging_);
}

std::string Worker::write(const Lot& lot) {
  Writer& writer = conversion_->writer();
  const Resources& resources = conversion_->options.resources;
  Subset units(writer, lot);
  std::vector<Receipt> receipts(lot.size());
  run(units, make_plan(units, resources), resources, {}, [&](std::int64_t place, const Losses& losses) {
    receipts[place] = {writer.record(lot[place]), losses};
  });
  writer.flush();
  writer.close();
  return encode_receipts(receipts);
}

}  // namespace tensorferry
